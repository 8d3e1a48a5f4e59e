"""A model as an ONNX file, in floating point or int8, which is checked before it is written."""
