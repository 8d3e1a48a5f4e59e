"""The tasks on boxes: `detect`, `segment` and `localize`. `task.py` is the way in.

Throughout, a box is x1, y1, x2, y2 in pixels, and a size is width and height. The *original* is an
image at its full size, and answers are in its pixels. A mask is a small square that spans its box.
"""
