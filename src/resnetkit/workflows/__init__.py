"""What the commands do with a task: train, load, predict, score and compare.

The code here works for every task, by asking a `tasks.protocol.Task` and never which one it is.
"""
