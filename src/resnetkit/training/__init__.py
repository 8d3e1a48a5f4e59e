"""The training loop, which counts steps and knows nothing of the task.

`loop.train` takes one `Phase` of a `Job` to its end. For each step it gets the learning rate from
`schedules`, runs `step.TrainingStep`, and from time to time logs and writes `checkpoints`.
"""
