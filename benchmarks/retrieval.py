"""Retrieval mAP of each encoding, and the time of a lookup among 100,000 vectors beside NumPy's.

The training images are the collection. Validation images look for their class, and damaged copies
for their original.
"""

import io
import statistics
import timeit

import numpy as np
import torch
import torch.nn.functional as F
from common import parser_for, print_headings, print_row
from PIL import Image
from sklearn.metrics import average_precision_score

from resnetkit.backends import choosing
from resnetkit.config.hardware import Hardware
from resnetkit.core.progress import Reporter
from resnetkit.data.opening import open_dataset
from resnetkit.data.transforms.preprocess import fit
from resnetkit.retrieval import encodings, searching
from resnetkit.retrieval.encodings import descriptors_of
from resnetkit.tasks.features import FeatureExtractor
from resnetkit.weights import loading

COPIES = 300
LOOKUP_VECTORS = 100_000
# The dimensions that PCA keeps, and whether it whitens.
REDUCTIONS = {"none": (0, False), "plain": (512, False), "whitened": (128, True)}


def damaged(image, generator):
    """Return from 30% to 80% of the area, anywhere, as a JPEG of quality 15 to 50."""
    scale = generator.uniform(0.3, 0.8) ** 0.5
    width, height = round(image.width * scale), round(image.height * scale)
    left = generator.integers(image.width - width + 1)
    top = generator.integers(image.height - height + 1)
    window = image.crop((left, top, left + width, top + height))
    buffer = io.BytesIO()
    window.save(buffer, "JPEG", quality=int(generator.integers(15, 51)))
    return Image.open(buffer)


def describe(extractor, images):
    pixels = np.array([fit(image, extractor.card.preprocessing) for image in images])
    batches = torch.from_numpy(pixels).split(extractor.batch_size)
    return torch.cat([descriptors_of(extractor, batch.numpy()) for batch in batches])


def encode(encoder, descriptors):
    return torch.cat([encoder(batch) for batch in descriptors.split(64)])


def mean_average_precision(queries, collection, relevant):
    similarities = (queries @ collection.T).numpy()
    return statistics.fmean(map(average_precision_score, relevant, similarities))


def milliseconds(work):
    return 1000 * statistics.median(timeit.repeat(work, number=1, repeat=15))


def time_lookup(dimensions):
    vectors = F.normalize(torch.randn(LOOKUP_VECTORS, dimensions), dim=1)
    query = vectors[7]
    ours = milliseconds(lambda: searching.nearest(vectors, query, 10))
    plain = milliseconds(lambda: np.argsort(vectors.numpy() @ query.numpy())[-10:])
    print(
        f"A lookup among {LOOKUP_VECTORS:,} vectors of {dimensions:,}: {ours:.1f} ms; "
        f"with NumPy {plain:.1f} ms"
    )


def score_encodings(extractor, train, val):
    generator = np.random.default_rng(0)
    originals = generator.permutation(len(train))[:COPIES]
    train_descriptors = describe(extractor, map(train.image, range(len(train))))
    val_descriptors = describe(extractor, map(val.image, range(len(val))))
    copies = (damaged(train.image(index), generator) for index in originals)
    copy_descriptors = describe(extractor, copies)
    is_same_class = val.labels[:, None] == train.labels
    is_original = originals[:, None] == np.arange(len(train))

    print_headings("encoding", "PCA", "values", "same class", "copies", "mean")
    for encoding in encodings.ENCODINGS:
        for name, (dimensions, whiten) in REDUCTIONS.items():
            encoder = encodings.fit(encoding, train_descriptors, dimensions, whiten)
            collection = encode(encoder, train_descriptors)
            val_queries = encode(encoder, val_descriptors)
            copy_queries = encode(encoder, copy_descriptors)
            by_class = mean_average_precision(val_queries, collection, is_same_class)
            by_copy = mean_average_precision(copy_queries, collection, is_original)
            scores = [f"{score:.3f}" for score in (by_class, by_copy, (by_class + by_copy) / 2)]
            print_row(encoding, name, f"{collection.shape[1]:,}", *scores)


def main():
    parser = parser_for(__doc__)
    parser.add_argument("photos", help="a folder with train/ and val/ folders of classes")
    parser.add_argument("--model", default="resnet50")
    options = parser.parse_args()
    model = loading.load(options.model, Reporter())
    extractor = FeatureExtractor(model, choosing.start_runtime(Hardware()))
    splits = open_dataset(options.photos, Reporter()).splits
    score_encodings(extractor, splits["train"], splits["val"])
    for dimensions in (512, 2048):
        time_lookup(dimensions)


if __name__ == "__main__":
    main()
