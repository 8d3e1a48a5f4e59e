"""Training, resuming and scoring on archives, Parquet, shards and Python objects."""

import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from container_helpers import class_label, write_parquet, write_tar
from helpers import (
    ROOT,
    TINY,
    Crash,
    class_folders,
    code_blocks,
    finished,
    held_out,
    picture,
    result_of,
    save,
    stop_at,
    torchrun,
    weights,
)
from PIL import Image
from torchvision import datasets

import resnetkit

pytestmark = pytest.mark.usefixtures("scratch")
SHORT = {**TINY, "steps": 8, "batch_size": 8}
# Images are decoded at each use, as those of a large data set are.
STREAMED = {"checkpoint_steps": 2, "augment": "crop", "check_limit": 0}


@pytest.fixture(scope="module")
def forms(tmp_path_factory):
    """The same images in each form. The shards hold them in another order than the folder does."""
    root = tmp_path_factory.mktemp("forms")
    folder = class_folders(root / "pets", {"a": 10, "b": 10})
    files = sorted(folder.glob("*/*"))
    for number, rows in enumerate(np.random.default_rng(0).permutation(20).reshape(2, 10)):
        columns = {"image": [], "label": []}
        members = {}
        for row in rows:
            name = files[row].relative_to(folder).as_posix()
            content, label = files[row].read_bytes(), int(row // 10)
            columns["image"].append({"bytes": content, "path": name})
            columns["label"].append(label)
            members[name] = content
            members[name.replace(".png", ".cls")] = str(label)
        features = {"label": class_label("a", "b")}
        write_parquet(root / f"parquet/{number}.parquet", columns, features, row_group_size=3)
        if number == 0:
            write_tar(root / "shards/0.tar", members, "w")
        else:
            write_tar(root / "shards/1.tar.gz", members, "w:gz")
    (root / "shards/classnames.txt").write_text("a\nb\n")
    return {
        "folder": folder,
        "zip": shutil.make_archive(root / "pets", "zip", folder),
        "parquet": root / "parquet",
        "shards": root / "shards",
        "pairs": [(file, file.parent.name) for file in files],
        "ImageFolder": datasets.ImageFolder(folder),
    }


@pytest.fixture(scope="module")
def from_folder(forms, tmp_path_factory):
    return resnetkit.train(
        forms["folder"], **SHORT, set=STREAMED, out=tmp_path_factory.mktemp("run")
    )


@pytest.mark.parametrize("form", ["zip", "parquet", "shards", "pairs", "ImageFolder"])
def test_each_form_resumes_to_the_folders_weights_and_finds_its_validation_split(
    forms, from_folder, form
):
    with pytest.raises(Crash):
        resnetkit.train(forms[form], **SHORT, set=STREAMED, progress=stop_at("network", 5))
    result = resnetkit.train(forms[form], resume=True)
    assert Path(result.run).name == f"{'pets' if form == 'zip' else form}-1"
    assert weights(result.run) == weights(from_folder.run)
    scored = resnetkit.eval(result.run, forms[form])
    assert scored.split == "val"
    assert scored.images == from_folder.images
    assert scored.top1 == from_folder.top1
    assert "resnetkit-" not in Path(result.run, "run.json").read_text()


def arrays(count, first_seed=0, side=32):
    images = np.stack([picture(row % 2, first_seed + row, (side, side)) for row in range(count)])
    return images, np.arange(count) % 2


def test_a_run_on_arrays_knows_them_from_other_arrays():
    data, others = arrays(20), arrays(20, first_seed=100)
    options = {"model": "cifar-resnet8", "steps": 6}
    with pytest.raises(Crash):
        resnetkit.train(
            data, **options, set={"checkpoint_steps": 2}, progress=stop_at("network", 3)
        )
    with pytest.raises(
        resnetkit.ResnetkitError, match="is not the data that this run was started on"
    ):
        resnetkit.train(others, resume=True)

    result = resnetkit.train(data, resume=True)
    assert (Path(result.run).name, result.recipe) == ("arrays-1", "paper")
    assert weights(result.run) == weights(resnetkit.train(data, **options).run)
    stored_name = json.loads(Path(result.run, "run.json").read_text())["data"]
    assert re.fullmatch("<arrays [0-9a-f]{8}>", stored_name)

    on_same = resnetkit.eval(result.run, data)
    assert (on_same.split, on_same.images) == ("val", len(held_out(result.run)))
    on_others = resnetkit.eval(result.run, others)
    assert (on_others.split, on_others.images) == ("all", 20)


def test_large_images_in_memory_are_fine_tuned_as_files_are(trained):
    images, labels = arrays(20, side=72)
    for row, image in enumerate(images):
        save(Image.fromarray(image), Path(f"val/{labels[row]}/{row}.png"))
    pairs = list(zip(map(Image.fromarray, images), labels, strict=True))
    result = resnetkit.train({"train": pairs[:16], "test": pairs[16:]}, model=trained.run, epochs=1)
    assert (result.recipe, result.split, result.images, result.top1) == ("finetune", "test", 4, 1)
    assert resnetkit.eval(result.run, "val").top1 == 1


def test_check_finds_duplicates_and_leaks_among_arrays():
    images, labels = arrays(24)
    images[23] = images[1]
    data = {"train": (images[:22], labels[:22]), "val": (images[22:], labels[22:])}
    result = resnetkit.check(data)
    assert result.splits == {"train": 22, "val": 2}
    assert [(problem.kind, problem.path) for problem in result.problems] == [("leak", "val#1")]


def test_export_and_study_take_python_objects(trained, photos):
    frame = pd.DataFrame(
        [{"image": path, "label": path.parent.name} for path in sorted(photos.glob("*/[0-4].png"))]
    )
    exported = resnetkit.export(trained.run, out="model.onnx", data=frame)
    assert (exported.images, exported.agreement) == (len(frame), 1)
    study = resnetkit.study(
        "degradation", arrays(20), depths=[8, 14], steps=2, batch_size=4, out="study"
    )
    assert study.data.startswith("<arrays ")
    assert len(study.results) == 4


def test_the_manuals_example(capsys):
    exec(code_blocks(ROOT / "docs/data.md", "python")[0], {})
    assert 0 <= float(capsys.readouterr().out) <= 1


def test_predict_says_that_it_used_the_first_frame(trained):
    save(picture(0, 0), Path("film.gif"), save_all=True, append_images=[picture(1, 0)])
    result = resnetkit.predict(trained.run, ["film.gif", save(picture(1, 0), Path("still.gif"))])
    assert [prediction.label for prediction in result.predictions] == ["a", "b"]
    assert result.notes == [
        "several-frames: film.gif: has several frames or pages, and only the first is used."
    ]


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_parquet_resumes_under_torchrun_to_the_weights_that_shards_give(forms, scratch):
    options = ["--device=cpu"]
    options += [f"--{key.replace('_', '-')}={value}" for key, value in SHORT.items()]
    options += [f"--set={key}={value}" for key, value in STREAMED.items()]
    Path("crashing.py").write_text(CRASHING)
    result_of(torchrun(1, 2, "train", forms["shards"], *options, "--out", "unbroken"))
    (crashed,) = torchrun(
        1, 2, "train", forms["parquet"], *options, "--out", "run", module="crashing"
    )
    finished(crashed, 1)
    assert Path("run/resume/network.safetensors").exists()
    result_of(torchrun(1, 2, "train", forms["parquet"], "--out", "run", "--resume"))
    assert weights("run") == weights("unbroken")
    assert scratch() == []


CRASHING = """
import os
from resnetkit.cli import main
from resnetkit.core.progress import Reporter

def crash_at_step_5(self, stage, done, *_):
    if (stage, done) == ("network", 5):
        os._exit(1)

Reporter.advance = crash_at_step_5
main()
"""
