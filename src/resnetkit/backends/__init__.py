"""How a network runs. `protocol.Backend` is the interface, and `choosing.choose` picks one.

`eager` is plain PyTorch, `onednn` adds oneDNN's fused operators, and `native` has our own kernels.
`recording` lists what an unknown module does, for `native` to fuse.
`onnx` is no `Backend`: it runs an export, which is a whole graph and not a module.
"""
