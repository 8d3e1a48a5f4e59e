"""Classifiers, with one label an image or several.

`task` is the way in. It and the modules that predict from an export import no torch: `recipes`,
`schemes`, `metrics`, `predictor`, `outputs` and `preview`. All others are behind `torch_side`.

A run starts in `trainer`, goes through `finetune` or `scratch`, and ends in `finishing`.
"""
