"""The prediction server of `resnet serve`. It imports no torch.

A request to `server.py` is checked by `access.py`, has its files read by `uploads.py`, and is
answered by `batching.py`.
"""
