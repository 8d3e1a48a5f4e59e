"""Trained weights: our model file, the hub, and conversion from and to other libraries.

`catalogue` says what MODEL names, and `loading` turns that into a `file.Model`. Another
library's checkpoint goes through these modules in turn, which `conversion` and `hub` drive:

    checkpoint      reads the file into flat tables, through `torch_files` if it is a pickle
    backbones       finds the ResNets in it by their `key_names`, and chooses one
    identification  works out that one's architecture
    last_layer      finds its classifier, if it has one
    extraction      runs those three, and loads the result into our network
    options         supplies the preprocessing, which a checkpoint seldom records
    rcnn            adds the other layers of torchvision's detectors
    detr            adds those of transformers' DETR

`writers` goes the other way, to timm and torchvision.
"""
