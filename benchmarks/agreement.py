"""ResNet-50 from files to answers: timm in fp32, beside `resnet eval` at two precisions.

It also compares the answers of the two back ends with those of PyTorch's operators in fp32.
PHOTOS has folders named by ImageNet's WordNet ids.
"""

import timm
import torch
from common import parser_for
from contestants import WEIGHTS
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

import resnetkit


@torch.no_grad()
def reference(photos):
    """Return timm's top-1, and the largest gap between its logits and ours on the same inputs."""
    network = timm.create_model(f"hf-hub:{WEIGHTS}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    images = ImageFolder(photos, transform)
    synsets = timm.data.ImageNetInfo().label_names()
    imagenet_labels = torch.tensor([synsets.index(name) for name in images.classes])
    ours = resnetkit.load(WEIGHTS).module
    hits = 0
    gap = 0.0
    for inputs, labels in DataLoader(images, 8):
        logits = network(inputs)
        hits += int((logits.argmax(1) == imagenet_labels[labels]).sum())
        gap = max(gap, float((logits - ours(inputs)).abs().max()))
    return hits / len(images), gap


def compare_back_ends(photos):
    def predictions(backend, precision):
        return resnetkit.predict(WEIGHTS, photos, backend=backend, precision=precision).predictions

    exact_predictions = predictions("torch", "fp32")
    for backend, precision in (("native", "fp32"), ("native", "auto"), ("torch", "auto")):
        pairs = list(zip(predictions(backend, precision), exact_predictions, strict=True))
        same = sum(prediction.label == exact.label for prediction, exact in pairs)
        gaps = [abs(prediction.score - exact.score) for prediction, exact in pairs]
        print(
            f"{backend} at precision {precision}: the same label for {same} of {len(pairs)} "
            f"photos. The best score is off by {sum(gaps) / len(gaps):.1e} on average, "
            f"and by {max(gaps):.1e} at most."
        )


def main():
    parser = parser_for(__doc__)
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
