"""What the commands do with a task. The code here asks a `Task`, and never which one it is.

- `reading`: from DATA to a data set
- `loading`, `models`: from MODEL to a predictor, or to PyTorch weights
- `training_request`, `training`: `train`
- `predicting`: `predict`
- `scoring`: `eval`
- `comparing`, `shared_images`, `significance`: `report` on several runs
- `describing`: `info`
- `single_head`: `convert --single-head`, which is for classifiers alone
"""
