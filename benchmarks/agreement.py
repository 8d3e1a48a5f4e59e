"""ResNet-50 from files to answers: timm in fp32 beside `resnet eval` in fp32 and at its default precision.

It also compares the answers of the two back ends with those of PyTorch's operators in fp32.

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
    images = ImageFolder(
        photos, timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    )
    synsets = timm.data.ImageNetInfo().label_names()
    positions = torch.tensor([synsets.index(name) for name in images.classes])
    ours, hits, gap = resnetkit.load(WEIGHTS).module, 0, 0.0
    for inputs, labels in DataLoader(images, 8):
        logits = network(inputs)
        hits += int((logits.argmax(1) == positions[labels]).sum())
        gap = max(gap, float((logits - ours(inputs)).abs().max()))
    return hits / len(images), gap


def compare_back_ends(photos):
    def answers(backend, precision):
        return resnetkit.predict(WEIGHTS, photos, backend=backend, precision=precision).predictions

    expected = answers("torch", "fp32")
    for backend, precision in (("native", "fp32"), ("native", "auto"), ("torch", "auto")):
        pairs = list(zip(answers(backend, precision), expected, strict=True))
        same = sum(one.label == other.label for one, other in pairs)
        gaps = [abs(one.score - other.score) for one, other in pairs]
        print(
            f"{backend} at precision {precision}: the same label for {same} of {len(pairs)} photos. "
            f"The best score is off by {sum(gaps) / len(gaps):.1e} on average, and by {max(gaps):.1e} at most."
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos")
    photos = parser.parse_args().photos
    top1, gap = reference(photos)
    print(f"Logits differ from timm's by at most {gap:.1e}.")
    for precision in ("fp32", "auto"):
        points = 100 * (resnetkit.eval(WEIGHTS, photos, precision=precision).top1 - top1)
        print(f"Top-1 at precision {precision}: {points:+.1f} points from timm's.")
    compare_back_ends(photos)


if __name__ == "__main__":
    main()
