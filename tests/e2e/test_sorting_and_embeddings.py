"""`predict --sort` and `--embeddings`."""

import os
import shutil
import unicodedata
from pathlib import Path, PureWindowsPath

import numpy as np
import pytest
import torch
from helpers import FIXTURES, Crash, as_json, model_file, picture, read, refusal, save
from hypothesis import example, given
from hypothesis import strategies as st

import resnetkit
from resnetkit.config.card import Preprocessing
from resnetkit.tasks.classification.outputs import folder_names

MODEL, EXPORT = FIXTURES / "classifier-4.safetensors", FIXTURES / "export-4.onnx"


def contents(folder):
    files = filter(Path.is_file, Path(folder).rglob("[!.]*"))
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


@pytest.fixture
def pool():
    """Photos whose names would clash in a sorted folder, an unfamiliar one and a broken file."""
    save(picture(0, 900), Path("pool/1/x.png"))
    save(picture(0, 903), Path("pool/2/x.png"))
    save(picture(0, 906), Path("pool/3/x-2.png"))  # the name that the second x.png would get
    save(picture(1, 901), Path("pool/4/y.png"))
    save(picture(3, 0), Path("pool/5/odd.png"))
    Path("pool/1/broken.png").write_text("not an image")
    return contents("pool")


@pytest.mark.parametrize("model", [MODEL, EXPORT])
def test_photos_are_copied_by_class_and_none_is_overwritten(pool, model):
    os.utime("pool/4/y.png", (1e9, 1e9))
    resnetkit.predict(model, "pool", sort="sorted")
    assert contents("sorted") == {
        "a/x.png": pool["1/x.png"],
        "a/x-2.png": pool["2/x.png"],
        "a/x-2-2.png": pool["3/x-2.png"],
        "b/y.png": pool["4/y.png"],
        "_unfamiliar/odd.png": pool["5/odd.png"],
    }
    assert contents("pool") == pool
    assert Path("sorted/b/y.png").stat().st_mtime == 1e9
    assert sorted(read("sorted")["all"].values()) == ["a", "a", "a", "b"]
    assert "never overwritten" in refusal("predict", model, "pool", "--sort", "sorted")


def test_several_labels_none_and_names_that_no_folder_can_have():
    model_file(
        Path("model"),
        classes=["../up", "Cat", "cat", "never"],
        task="multilabel",
        thresholds=(0, 0, 0, 1),
    )
    photo = save(picture(0, 0), Path("pool/1.png"))
    result = resnetkit.predict("model", photo, sort="out/sorted")
    assert set(contents("out")) == {
        f"sorted/{folder}/1.png" for folder in ("_._up", "Cat", "cat-2")
    }
    assert "../up is in _._up" in result.notes[0]
    as_json("predict", "model", photo, "--sort", "unsure", "--min-score", 1)
    assert list(contents("unsure")) == ["_unlabelled/1.png"]


@given(st.lists(st.text("aAé\u0301./\\:* \0\ud800-2_") | st.text(), unique=True, max_size=8))
@example(
    [
        "..",
        ".",
        "",
        "CON",
        "nul.txt",
        "_Unfamiliar",
        "é" * 300,
        "é" * 301,
        "a/b",
        "a_b",
        "a_b-2",
        "end. ",
    ]
)
def test_every_class_gets_a_safe_folder_of_its_own(classes):
    folders = list(folder_names(classes).values())
    distinct = {unicodedata.normalize("NFD", name.casefold()) for name in folders}
    assert len(distinct - {"_unfamiliar", "_unlabelled"}) == len(classes)
    for name in folders:
        assert PureWindowsPath(name).parts == (name,)
        assert not PureWindowsPath(name).is_reserved()
        assert not name.startswith(".")
        assert not name.endswith((".", " "))
        assert "\0" not in name
        assert len(name.encode()) <= 255


def test_a_copy_that_fails_leaves_no_part_of_itself(pool, monkeypatch):
    def full(source, copy):
        copy.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(shutil, "copyfile", full)
    assert "No space left" in refusal("predict", MODEL, "pool/4", "--sort", "sorted")
    assert contents("sorted") == {}


def test_embeddings_are_the_pooled_features_with_a_row_for_every_line():
    model_file(Path("model"), preprocessing=Preprocessing(size=32, mean=(0, 0, 0), std=(1, 1, 1)))
    # With twelve, the count of rows in the file's header gains a digit as it grows.
    images = [picture(seed, seed, (32, 32)) for seed in range(12)]
    for number, image in enumerate(images):
        save(image, Path(f"pool/{number:02}.png"))
    Path("pool/00.png").write_text("not an image")
    Path("pool/05.png").write_text("nor this")
    resnetkit.predict("model", "pool", embeddings="out/all.npy", precision="fp32")

    inputs = torch.from_numpy(np.array(images)).permute(0, 3, 1, 2) / 255
    expected = resnetkit.load("model").module.features(inputs).mean((2, 3)).detach().numpy()
    expected[[0, 5]] = np.nan
    np.testing.assert_allclose(np.load("out/all.npy"), expected, atol=1e-4, strict=True)


def test_an_export_gives_its_models_embeddings(pool):
    for model, out in ((MODEL, "model.npy"), (EXPORT, "export.npy")):
        as_json("predict", model, "pool/4", "pool/5", "--embeddings", out, "--precision", "fp32")
    np.testing.assert_allclose(np.load("export.npy"), np.load("model.npy"), atol=1e-4)


def test_both_are_whole_after_every_answer(pool):
    seen = []

    def look(result):
        seen.append((len(np.load("all.npy")), len(contents("sorted"))))
        if len(seen) == 3:
            raise Crash

    with pytest.raises(Crash):
        resnetkit.predict(EXPORT, "pool", sort="sorted", embeddings="all.npy", stream=look)
    assert (seen, len(np.load("all.npy"))) == ([(1, 0), (2, 1), (3, 2)], 3)


def test_refusals(pool):
    Path("film.mp4").touch()
    for model, arguments, cause in [
        (MODEL, ["--embeddings", "all.csv"], "End its name in .npy"),
        (MODEL, ["--sort", "sorted.jpg"], "takes a folder"),
        (MODEL, ["film.mp4", "--sort", "sorted"], "frames are not files"),
        (FIXTURES / "export-1.onnx", ["--embeddings", "all.npy"], "Export it again"),
        (FIXTURES / "detector-1.onnx", ["--sort", "sorted"], "does not apply"),
    ]:
        assert cause in refusal("predict", model, "pool", *arguments)
    assert {path.name for path in Path().iterdir()} - {"home"} == {"pool", "film.mp4"}
