"""Networks that find boxes. They import torchvision, which is slow, so classifiers never load them.

Terms:
    box         x1, y1, x2, y2 in the pixels of the network's input
    image size  a tensor of width and height, which is also the image's bottom right corner
    maps        a list of feature maps, one for each level, the finest first
    stride      the input pixels to a cell of a level's map
    anchor      a fixed box at a cell
    deltas      four numbers that move a box: shifts of its centre, and logarithms of its sides
    proposal    an anchor that the region proposal network (RPN) has scored and moved
    region      any box that is pooled from the maps and classified
    query       one of DETR's learnt slots, each of which gives a box
    NMS         non-maximum suppression

Shapes: N images, A anchors in an image, R regions, K classes, C channels.
"""
