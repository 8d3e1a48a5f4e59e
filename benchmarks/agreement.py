"""ResNet-50 from files to answers: timm in fp32 beside `resnet eval` in fp32 and at its default precision.

PHOTOS has folders named by ImageNet's WordNet ids.
"""

import argparse

import timm
import torch
from contestants import WEIGHTS
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

import resnetkit


@torch.no_grad()
def reference(photos):
    """timm's top-1, and the largest difference between its logits and ours on the same inputs."""
    network = timm.create_model(f"hf-hub:{WEIGHTS}", pretrained=True).eval()
    images = ImageFolder(photos, timm.data.create_transform(**timm.data.resolve_model_data_config(network)))
    synsets = timm.data.ImageNetInfo().label_names()
    positions = torch.tensor([synsets.index(name) for name in images.classes])
    ours, hits, gap = resnetkit.load(WEIGHTS).module, 0, 0.0
    for inputs, labels in DataLoader(images, 8):
        logits = network(inputs)
        hits += int((logits.argmax(1) == positions[labels]).sum())
        gap = max(gap, float((logits - ours(inputs)).abs().max()))
    return hits / len(images), gap


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos")
    photos = parser.parse_args().photos
    top1, gap = reference(photos)
    print(f"Logits differ from timm's by at most {gap:.1e}.")
    for precision in ("fp32", "auto"):
        points = 100 * (resnetkit.eval(WEIGHTS, photos, precision=precision).top1 - top1)
        print(f"Top-1 at precision {precision}: {points:+.1f} points from timm's.")


if __name__ == "__main__":
    main()
