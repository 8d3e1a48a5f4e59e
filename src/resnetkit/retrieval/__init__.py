"""Finding similar images, for `resnet index` and `resnet search`.

`encodings.py` turns a network's maps into one vector an image, and `store.py` keeps the vectors.
`updating.py` and `searching.py` are the two commands.
"""
