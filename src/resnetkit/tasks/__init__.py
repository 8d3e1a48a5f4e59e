"""Everything that differs between tasks. Code outside asks a `protocol.Task`, never which it is.

Each subpackage is one family of tasks, and `registry` lists them. The other modules are what the
families share:

- `protocol`: the `Task` and its `TorchSide`
- `predictor`, `outputs`: from images to answers, and the files that `predict` writes
- `evaluation`: the one loop that scores images
- `trainer`: a `Trainer`, which plans a run and fits a model
- `planning`, `splits`, `continuing`, `mirroring`, `timing`: the steps of a plan
- `features`, `probe`: a frozen network's features, and the linear models that are fitted to them
- `exportable`: a task's part in an export
"""
