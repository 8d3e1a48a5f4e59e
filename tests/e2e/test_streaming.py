"""`predict` gives each answer as it is finished, and a stop or a bad output loses none."""

import errno
import io
import json
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from box_helpers import opened, scene
from helpers import (
    FIXTURES,
    as_json,
    csv_rows,
    picture,
    python,
    read,
    refusal,
    resnet,
    save,
    text_of,
)
from PIL import Image
from system_helpers import IS_WINDOWS, TERMINATE, needs_dev_full, send_signal, stoppable

import resnetkit
from resnetkit.data.tree import Tree
from resnetkit.tasks.detection.outputs import CocoResults

CLASSIFIER, DETECTOR = FIXTURES / "export-1.onnx", FIXTURES / "detector-1.onnx"


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    """20,000 files, whose lines overfill a pipe, so a command cannot end before they are read."""
    first = save(picture(0, 0, (8, 8)), tmp_path_factory.mktemp("many") / "00000.png")
    content = first.read_bytes()
    for number in range(1, 20_000):
        first.with_stem(f"{number:05}").write_bytes(content)
    return first.parent


@pytest.fixture
def scenes():
    return [save(scene(1002)[0], Path(f"scenes/{number}.png")) for number in range(6)]


@pytest.mark.parametrize(("stop", "options"), [(signal.SIGINT, ["--json"]), (TERMINATE, [])])
def test_a_stop_among_20000_files_keeps_every_finished_line(many, stop, options):
    command = ["predict", CLASSIFIER, many, "--csv", "all.csv", "--threads", 1, *options]
    with stoppable(*command) as process:
        lines = [process.stdout.readline() for _ in range(100)]
        send_signal(process, stop)
        lines += process.stdout.readlines()
        errors = process.stderr.read()
    assert process.returncode == 130
    assert 100 <= len(lines) < 20_000
    assert lines[-1].endswith("\n")

    if "--json" in options:
        printed = [json.loads(line)["path"] for line in lines]
    else:
        printed = [line.rpartition(": ")[0] for line in lines]
    assert printed == [str(many / f"{number:05}.png") for number in range(len(lines))]
    assert printed == [row["path"] for row in csv_rows("all.csv")]
    assert errors.endswith(
        f"Stopped after {len(lines):,} images. The answers so far are in all.csv.\n"
    )


@pytest.mark.parametrize("layout", ["yolo", "voc", "coco"])
def test_ctrl_c_in_the_middle_of_an_image_leaves_it_in_every_output(scenes, monkeypatch, layout):
    add = CocoResults.add

    def interrupted(self, index, *rest):
        if index == 2:
            signal.raise_signal(signal.SIGINT)
        return add(self, index, *rest)

    monkeypatch.setattr(CocoResults, "add", interrupted)
    outputs = ["--csv=all.csv", "--coco=all.json", "--draw=drawn", "--dataset=draft"]
    outputs.append(f"--format={layout}")
    # A shell's background jobs ignore SIGINT.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        result = resnet("predict", DETECTOR, *scenes, *outputs, "--json")
    finally:
        signal.signal(signal.SIGINT, before)
    lines = list(map(json.loads, result.stdout.splitlines()))
    assert (result.exit_code, [line["path"] for line in lines]) == (130, list(map(str, scenes[:3])))
    row_paths = []
    for line in lines:
        row_paths += [line["path"]] * len(line["objects"])
    assert [row["path"] for row in csv_rows("all.csv")] == row_paths
    assert {row["image_id"] for row in json.loads(Path("all.json").read_text())} == {0, 1, 2}
    assert len(list(Path("drawn").iterdir())) == 3
    assert [list(split) for split in opened(Path("draft"))[0].values()] == [["0", "1", "2"]]


def test_a_stop_leaves_sorted_copies_and_embeddings_for_each_finished_image(scenes):
    def stop(result):
        if result.predictions[0].path == str(scenes[2]):
            raise KeyboardInterrupt

    outputs = {"sort": "sorted", "embeddings": "all.npy", "maps": "maps"}
    with pytest.raises(KeyboardInterrupt, match="after 3 images"):
        resnetkit.predict(FIXTURES / "run-1", scenes, **outputs, stream=stop)
    assert len(np.load("all.npy")) == 3
    for folder in ("sorted", "maps"):
        assert len(list(Path(folder).rglob("*.png"))) == 3


def test_the_files_are_whole_after_each_image(scenes):
    streamed = []

    def check_files(result):
        (prediction,) = result.predictions
        streamed.append(prediction)
        assert csv_rows("all.csv")[-1]["path"] == prediction.path
        assert len({row["image_id"] for row in json.loads(text_of("all.json"))}) == len(streamed)

    whole = resnetkit.predict(DETECTOR, scenes, csv="all.csv", coco="all.json", stream=check_files)
    assert len(streamed) == len(scenes)
    assert streamed == whole.predictions


def test_an_output_that_cannot_be_written_is_refused_before_the_model_loads(scenes, monkeypatch):
    assert "Cannot write" in refusal(
        "predict", "no-such-model", *scenes, "--csv", scenes[0] / "all.csv"
    )

    def read_only(path, **options):  # permissions do not stop root
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    monkeypatch.setattr(Path, "touch", read_only)
    for flag in ("--csv", "--coco", "--draw", "--dataset", "--maps", "--sort", "--embeddings"):
        assert "Read-only file system" in refusal(
            "predict", "no-such-model", *scenes, flag, "new/out"
        )
    assert not Path("new").exists()


@pytest.mark.skipif(IS_WINDOWS, reason="Windows has no limit on the size of a process's files")
@pytest.mark.parametrize(("flag", "name"), [("csv", "all.csv"), ("coco", "all.json")])
def test_a_disk_that_fills_leaves_whole_rows(scenes, flag, name):
    import resource

    limits, whole = resource.getrlimit(resource.RLIMIT_FSIZE), []

    def fill(result):
        whole.append(Path(name).read_bytes())
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(whole[0]) + 10, limits[1]))

    try:
        with pytest.raises(resnetkit.ResnetkitError, match=f"Cannot write {name}"):
            resnetkit.predict(DETECTOR, scenes, stream=fill, **{flag: name})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert whole == [Path(name).read_bytes()]


@needs_dev_full
def test_standard_output_on_a_full_disk_is_an_error_with_its_cause(scenes):
    with Path("/dev/full").open("w") as full:
        command = [sys.executable, "-m", "resnetkit", "predict", CLASSIFIER, scenes[0], "--json"]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 2
    assert done.stderr == "Error: Cannot write to standard output: No space left on device.\n"


def test_a_reader_that_leaves_ends_the_command_quietly(many):
    with python("-m", "resnetkit", "predict", CLASSIFIER, many, "--threads", 1) as process:
        process.stdout.readline()
        process.stdout.close()
        assert process.wait() == 141
        assert "Error" not in process.stderr.read()


def test_top_3_gives_the_table_three_labels_and_it_reads_back(trained):
    for colour in range(3):
        save(picture(colour, 900), Path(f"pool/{colour}.png"))
    lines = as_json("predict", trained.run, "pool", "--top", 3, "--csv", "top.csv")
    for line, row in zip(lines, csv_rows("top.csv"), strict=True):
        for rank, entry in zip((1, 2, 3), line["top"], strict=True):
            assert row[f"label_{rank}"] == entry["label"]
            assert float(row[f"score_{rank}"]) == pytest.approx(entry["score"], abs=1e-4)
    assert read("top.csv")["all"] == {"pool/0.png": "a", "pool/1.png": "b", "pool/2.png": "c"}
    as_json("predict", trained.run, "pool", "--csv", "plain.csv")
    assert "label_1" not in csv_rows("plain.csv")[0]


def test_the_notes_on_coco_results_are_true(scenes):
    empty = save(scene(5, count=0)[0], Path("scenes/9.png"))
    result = resnetkit.predict(DETECTOR, [scenes[0], empty], coco="all.json")
    assert min(row["score"] for row in json.loads(Path("all.json").read_text())) < 0.5
    assert "all.json also gets the objects with low scores" in " ".join(result.notes)
    result = resnetkit.predict(DETECTOR, empty, coco="sure.json", min_score=0.99)
    assert Path("sure.json").read_text() == "[]"
    assert "low scores" not in " ".join(result.notes)


def test_bytes_a_file_object_and_a_tensor_get_the_files_answer():
    path, model = save(picture(1, 7), Path("a.png")), resnetkit.load(CLASSIFIER)
    tensor = torch.from_numpy(np.array(picture(1, 7))).permute(2, 0, 1)
    for image in (path.read_bytes(), io.BytesIO(path.read_bytes()), tensor, tensor[None]):
        assert [answer.top for answer in model.predict(image)] == [model.predict(path)[0].top]


def test_a_damaged_or_empty_pillow_image_gets_an_error_and_the_rest_an_answer():
    content = save(picture(1, 7), Path("a.png")).read_bytes()
    images = [Image.open(io.BytesIO(content[:-200])), Image.new("RGB", (0, 0)), picture(1, 7)]
    cut, empty, whole = resnetkit.load(CLASSIFIER).predict(images)
    assert "truncated" in cut.error
    assert empty.error == "the image has no pixels"
    assert whole.error is None


@needs_dev_full
@pytest.mark.parametrize("redirection", ["2>/dev/full", ">&- 2>&-"])
def test_a_log_that_cannot_be_written_loses_no_answer(scenes, redirection):
    scenes[1].write_text("not an image")
    command = [sys.executable, "-m", "resnetkit", "predict", CLASSIFIER, "scenes", "--csv=all.csv"]
    in_shell = ["sh", "-c", f'"$@" {redirection}', "sh", *command]
    assert subprocess.run(in_shell, stdout=subprocess.DEVNULL).returncode == 1
    assert [row["path"] for row in csv_rows("all.csv")] == list(map(str, scenes))


@pytest.mark.skipif(IS_WINDOWS, reason="Windows has no pipes in folders")
@pytest.mark.parametrize(("model", "copying"), [(CLASSIFIER, "--sort"), (DETECTOR, "--dataset")])
def test_a_pipe_is_read_if_it_is_named_and_passed_over_in_a_folder(scenes, model, copying):
    pipe = Path("scenes/pipe.png")
    os.mkfifo(pipe)
    Path("scenes/link.png").symlink_to(pipe.name)
    assert sorted(Tree(Path("scenes")).walk()) == [path.name for path in scenes]
    assert "is a pipe" in refusal("predict", model, pipe, copying, "copies")
    threading.Thread(target=pipe.write_bytes, args=[scenes[0].read_bytes()], daemon=True).start()
    piped, stored = resnetkit.predict(model, [pipe, scenes[0]]).predictions
    assert piped.path == str(pipe)
    assert piped.label == stored.label
    assert piped.score == pytest.approx(stored.score)
