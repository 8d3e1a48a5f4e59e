"""Retrieval mAP of each encoding, and the time of a lookup among 100,000 vectors beside NumPy's.

The training images are the collection. Validation images look for their class, and damaged copies for their original.
"""

import argparse
import io
import statistics
import timeit

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from sklearn.metrics import average_precision_score

from resnetkit import runtime
from resnetkit.config.hardware import Hardware
from resnetkit.core.progress import Reporter
from resnetkit.data.readers.layouts import open_dataset
from resnetkit.data.transforms.preprocess import fit
from resnetkit.retrieval import encodings, searching
from resnetkit.retrieval.encodings import descriptors_of
from resnetkit.tasks.features import FeatureExtractor
from resnetkit.weights import catalogue

COPIES, VECTORS = 300, 100_000
REDUCTIONS = {"none": (0, False), "plain": (512, False), "whitened": (128, True)}


def damaged(image, generator):
    """From 30% to 80% of the area, anywhere, as a JPEG of quality 15 to 50."""
    width, height = (
        round(side * area**0.5) for area in [generator.uniform(0.3, 0.8)] for side in image.size
    )
    left, top = (
        generator.integers(image.width - width + 1),
        generator.integers(image.height - height + 1),
    )
    window = image.crop((left, top, left + width, top + height))
    window.save(buffer := io.BytesIO(), "JPEG", quality=int(generator.integers(15, 51)))
    return Image.open(buffer)


def described(extractor, images):
    pixels = torch.from_numpy(
        np.array([fit(image, extractor.card.preprocessing) for image in images])
    )
    return torch.cat(
        [descriptors_of(extractor, batch.numpy()) for batch in pixels.split(extractor.batch_size)]
    )


def mean_average_precision(queries, collection, relevant):
    return statistics.fmean(
        map(average_precision_score, relevant, (queries @ collection.T).numpy())
    )


def lookup(dimensions):
    vectors = F.normalize(torch.randn(VECTORS, dimensions), dim=1)
    ours, plain = (
        1000 * statistics.median(timeit.repeat(search, number=1, repeat=15))
        for search in (
            lambda: searching.nearest(vectors, vectors[7], 10),
            lambda: np.argsort(vectors.numpy() @ vectors[7].numpy())[-10:],
        )
    )
    print(
        f"A lookup among {VECTORS:,} vectors of {dimensions:,}: {ours:.1f} ms; with NumPy {plain:.1f} ms"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", help="a folder with train/ and val/ folders of classes")
    parser.add_argument("--model", default="resnet50")
    options = parser.parse_args()
    extractor = FeatureExtractor(
        catalogue.load(options.model, Reporter()), runtime.start(Hardware())
    )
    train, val = map(open_dataset(options.photos, Reporter()).splits.get, ("train", "val"))
    generator = np.random.default_rng(0)
    originals = generator.permutation(len(train))[:COPIES]
    sets = [described(extractor, map(split.image, range(len(split)))) for split in (train, val)]
    sets.append(described(extractor, (damaged(train.image(at), generator) for at in originals)))
    print("| encoding | PCA | values | same class | copies | mean |\n" + "|---" * 6 + "|")
    for encoding in encodings.ENCODINGS:
        for name, (dimensions, whiten) in REDUCTIONS.items():
            encoder = encodings.fit(encoding, sets[0], dimensions, whiten)
            collection, queries, copies = (
                torch.cat([encoder(part) for part in own.split(64)]) for own in sets
            )
            by_class = mean_average_precision(
                queries, collection, val.labels[:, None] == train.labels
            )
            by_copy = mean_average_precision(
                copies, collection, originals[:, None] == np.arange(len(train))
            )
            figures = " | ".join(
                f"{value:.3f}" for value in (by_class, by_copy, (by_class + by_copy) / 2)
            )
            print(f"| {encoding} | {name} | {collection.shape[1]:,} | {figures} |", flush=True)
    for dimensions in (512, 2048):
        lookup(dimensions)


if __name__ == "__main__":
    main()
