"""What people use in place of `resnet train`. It prints a peer's accuracy on `val`, as JSON."""

import json
import sys
from pathlib import Path

from common import parser_for


def fastai(photos):
    """Run fastai's own tutorial on timm's ResNet-50. Like ours, it takes bf16 if the CPU has it."""
    import torch
    from fastai.vision.all import (
        ImageDataLoaders,
        Resize,
        accuracy,
        aug_transforms,
        set_seed,
        vision_learner,
    )

    from resnetkit.runtime import has_bf16

    class InBf16(torch.nn.Module):
        """fastai's own mixed precision is for GPUs."""

        def __init__(self, body):
            super().__init__()
            self.body = body.to(memory_format=torch.channels_last)

        def forward(self, images):
            with torch.autocast("cpu", torch.bfloat16):
                images = images.as_subclass(torch.Tensor).to(memory_format=torch.channels_last)
                return self.body(images).float()

    set_seed(0)
    # fastai drops a batch that is not full.
    batch_size = min(64, len(list(photos.glob("train/*/*"))))
    loaders = ImageDataLoaders.from_folder(
        photos, valid="val", bs=batch_size, item_tfms=Resize(224), batch_tfms=aug_transforms()
    )
    learner = vision_learner(loaders, "resnet50.a1_in1k", metrics=accuracy)
    if has_bf16(torch.device("cpu")):
        learner.model[0] = InBf16(learner.model[0])
    with learner.no_bar(), learner.no_logging():
        learner.fine_tune(3)
    return float(learner.recorder.values[-1][-1])


def dinov2(photos):
    """Fit a logistic regression to DINOv2-small's class token, on photos squashed to 224 px."""
    import torch
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler
    from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
    from torchvision import datasets, transforms
    from transformers import AutoModel

    network = AutoModel.from_pretrained("facebook/dinov2-small").eval()
    normalize = transforms.Normalize(IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD)
    prepare = transforms.Compose([transforms.Resize((224, 224)), transforms.ToTensor(), normalize])

    @torch.no_grad()
    def features(split):
        images = datasets.ImageFolder(photos / split, prepare)
        tokens = [
            network(batch).pooler_output for batch, _ in torch.utils.data.DataLoader(images, 16)
        ]
        return torch.cat(tokens).numpy(), [images.classes[label] for label in images.targets]

    classifier = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
    return classifier.fit(*features("train")).score(*features("val"))


PEERS = {"fastai": fastai, "dinov2": dinov2}

if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("peer", choices=PEERS)
    parser.add_argument("photos", type=Path)
    options = parser.parse_args()
    del sys.path[0]  # or transformers would take kernels.py here for the package of that name
    print(json.dumps({"top1": PEERS[options.peer](options.photos)}))
