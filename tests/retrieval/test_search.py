"""The encodings against their definitions, and the index through the command."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import as_json, class_folders, model_file, picture, refusal, save
from sklearn.decomposition import PCA
from sklearn.preprocessing import normalize
from torch import distributions

import resnetkit
from resnetkit.retrieval import encodings, updating
from resnetkit.retrieval.store import IndexFolder
from resnetkit.tasks import predictor
from resnetkit.tasks.features import FeatureExtractor


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def test_vlad_sums_each_centres_residuals():
    local = randn(2, 30, 5)
    centres = randn(4, 5)
    expected = torch.zeros(2, 4, 5)
    for image, descriptors in enumerate(local):
        for descriptor in descriptors:
            nearest = min(range(4), key=lambda k: ((descriptor - centres[k]) ** 2).sum())
            expected[image, nearest] += descriptor - centres[nearest]
    torch.testing.assert_close(encodings.vlad(local, centres), expected)


def test_a_fisher_vector_is_the_gradient_of_the_log_likelihood():
    local, weights = randn(1, 30, 5), torch.tensor([0.2, 0.3, 0.5])
    means = randn(3, 5).requires_grad_()
    deviations = (randn(3, 1, 5)[:, 0].abs() + 0.5).requires_grad_()
    parts = distributions.Independent(distributions.Normal(means, deviations), 1)
    mixture = distributions.MixtureSameFamily(distributions.Categorical(weights), parts)
    mixture.log_prob(local[0]).mean().backward()
    # By the Fisher information's diagonal (Perronnin et al. 2010).
    scale = deviations / weights.sqrt()[:, None]
    expected = torch.cat([means.grad * scale, deviations.grad * scale / 2**0.5])
    torch.testing.assert_close(encodings.fisher(local, weights, means, deviations**2)[0], expected)


def test_whitening_leaves_uncorrelated_values_of_one_variance():
    descriptors = randn(400, 1, 40) * torch.linspace(0.5, 3, 40) + 1
    fitted = encodings.fit("pooled", descriptors, 20, whiten=True).fitted
    vectors = encodings.fit("pooled", descriptors, 0)(descriptors)
    rows = (vectors - fitted["centre"]) @ fitted["axes"]
    torch.testing.assert_close(rows.T.cov(), torch.eye(20), atol=0.01, rtol=0)


@pytest.mark.parametrize("whiten", [False, True])
def test_the_cosines_are_those_of_scikit_learns_pca_even_among_copies(whiten):
    descriptors = randn(10, 1, 100).repeat(6, 1, 1)  # so only 9 of the 20 axes have any variance
    plain = F.normalize(descriptors[:, 0]).numpy()
    expected = normalize(PCA(9, whiten=whiten).fit_transform(plain))
    vectors = encodings.fit("pooled", descriptors, 20, whiten)(descriptors).numpy()
    np.testing.assert_allclose(vectors @ vectors.T, expected @ expected.T, atol=1e-3)


@pytest.mark.parametrize("encoding", encodings.ENCODINGS)
def test_a_recompressed_copy_finds_its_original(tmp_path, photos, trained, encoding):
    shutil.copytree(trained.run, "run")
    made = as_json("index", "run", photos, "--out", "index", "--encoding", encoding)
    assert (made["images"], made["added"], made["encoding"]) == (120, 120, encoding)
    shutil.rmtree("run")
    copy = save(picture(1, 7).resize((80, 64)), tmp_path / "copy.jpg", quality=90)
    matches = as_json("search", shutil.move("index", "moved"), copy, "--top", 4)["matches"]
    assert (len(matches), matches[0]["path"]) == (4, str(photos / "b/7.png"))
    assert [match["score"] for match in matches] == sorted(
        (match["score"] for match in matches), reverse=True
    )


@pytest.mark.parametrize(
    ("images", "options", "values"),
    [(1100, {}, 512), (100, {}, 600), (100, {"whiten": True}, 50), (1100, {"dimensions": 0}, 600)],
)
def test_pca_shortens_the_vectors_of_a_large_collection(images, options, values):
    descriptors = randn(images, 1, 600)
    assert encodings.fit("pooled", descriptors, **options)(descriptors[:1]).shape == (1, values)


def test_an_update_encodes_only_what_changed(tmp_path, trained, monkeypatch):
    data = class_folders(tmp_path / "data", {"a": 4, "b": 4})
    resnetkit.index(trained.run, data, out="index", precision="fp32")
    (data / "a/0.png").unlink()
    (data / "a/1.png").rename(data / "a/renamed.png")
    os.utime(data / "a/2.png", (1, 1))
    save(picture(2, 0), data / "b/0.png")
    save(picture(2, 1), data / "new.png")
    (data / "empty.jpg").touch()
    moved = data.rename(tmp_path / "moved")
    encoded = []
    maps = FeatureExtractor.maps

    def recording_maps(extractor, pixels):
        encoded.extend(pixels)
        return maps(extractor, pixels)

    monkeypatch.setattr(FeatureExtractor, "maps", recording_maps)
    result = resnetkit.index(trained.run, moved, out="index", precision="fp32")
    assert (result.images, result.added, result.changed, result.removed) == (8, 2, 1, 2)
    assert len(encoded) == 2
    assert [problem.path for problem in result.problems] == ["empty.jpg"]
    resnetkit.index(trained.run, moved, out="fresh", precision="fp32")
    updated = IndexFolder("index").read()
    fresh = IndexFolder("fresh").read()
    assert (updated.names, updated.stamps) == (fresh.names, fresh.stamps)
    assert updated.header.folder == str(moved)
    np.testing.assert_allclose(updated.vectors, fresh.vectors, atol=1e-3)


def test_ctrl_c_keeps_what_is_done(photos, trained, monkeypatch):
    def interrupt(event):
        if event.stage == "indexing":
            raise KeyboardInterrupt

    monkeypatch.setattr(updating, "MAX_SAMPLE_IMAGES", 20)
    monkeypatch.setattr(predictor, "CPU_PIXELS", 10 * 32 * 32)  # batches of ten
    with pytest.raises(KeyboardInterrupt, match="30 images indexed"):
        resnetkit.index(
            trained.run, photos, out="index", device="cpu", backend="torch", progress=interrupt
        )
    assert resnetkit.index(trained.run, photos, out="index").added == 90


def test_mistakes_are_refused_and_lose_nothing(tmp_path, trained):
    data, others = (
        class_folders(tmp_path / name, {"a": 2}, first_seed=len(name))
        for name in ("data", "different")
    )
    resnetkit.index(trained.run, data, out="index")
    stored = Path("index/index.safetensors").read_bytes()
    model_file(tmp_path / "other.safetensors")
    for name, content in (
        ("cut", stored[:-9]),
        ("later", stored.replace(b'format\\": 1', b'format\\": 9')),
    ):
        Path(shutil.copytree("index", name), "index.safetensors").write_bytes(content)
    shutil.copy("other.safetensors", Path(shutil.copytree("index", "swapped"), "model.safetensors"))
    query = data / "a/4.png"
    for arguments, cause in [
        (["index", "other.safetensors", data, "--out", "index"], "other weights"),
        (
            ["index", trained.run, data, "--out", "index", "--encoding", "vlad"],
            "another --encoding",
        ),
        (["index", trained.run, data, "--out", "new", "--dimensions", 9], "too few"),
        (["index", trained.run, data / "a", "--out", "index"], "whole folder"),
        (["index", trained.run, others, "--out", "index"], "none of its images"),
        (["index", trained.run, data, "--out", others], "is not an index"),
        (["search", "cut", query], "is damaged"),
        (["search", "later", query], "index format 9"),
        (["search", "swapped", query], "not the model that made"),
        (["search", data, query], "is not an index"),
        (["search", "index", "other.safetensors"], "not an image"),
    ]:
        assert cause in refusal(*arguments)
    assert Path("index/index.safetensors").read_bytes() == stored
