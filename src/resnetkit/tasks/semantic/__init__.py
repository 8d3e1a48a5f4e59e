"""The task `semantic`: a class for every pixel.

`task`, `recipes`, `scaling`, `predictor` and `outputs` need no torch. `torch_side` leads to the
rest. A *class map* is described in `data/regions.py`.
"""
