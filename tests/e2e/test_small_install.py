"""The install without PyTorch, in a process that can import only what deploy/ installs."""

import json
import shutil
import tomllib
from importlib import metadata
from pathlib import Path

import httpx
import imagecodecs
import numpy as np
import pytest
import tifffile
from box_helpers import scene
from helpers import FIXTURES, ROOT, as_json, finished, python, save, text_of
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from system_helpers import STOPPABLE, TERMINATE, needs_any_bytes_in_names, send_signal

from resnetkit.core import extras

FULL = tomllib.loads(text_of(ROOT / "pyproject.toml"))["project"]
SMALL = tomllib.loads(text_of(ROOT / "deploy/pyproject.toml"))["project"]
CLASSIFIER, DETECTOR = str(FIXTURES / "export-1.onnx"), str(FIXTURES / "detector-1.onnx")
SEGMENTER = str(FIXTURES / "semantic-7.onnx")
HIDE_MODULES = """
import sys
for name in set({absent}) - set(sys.modules) - sys.stdlib_module_names:
    sys.modules[name] = None
"""
RUN_EACH = """
import json
from typer.testing import CliRunner
from resnetkit.cli.commands import app
for arguments in json.loads(sys.argv[1]):
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    print(json.dumps([result.exit_code, result.stdout, result.stderr]))
"""


def brought_by(requirements):
    """Return the distributions that installing `requirements` brings, with their dependencies."""
    names = set()
    for requirement in map(Requirement, requirements):
        if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
            names.add(canonicalize_name(requirement.name))
            names |= brought_by(metadata.requires(requirement.name) or ())
    return names


@pytest.fixture(scope="module")
def small():
    """A function that starts a script, in which every other installed library is absent."""
    installed = brought_by(SMALL["dependencies"]) | {"resnetkit"}
    absent = []
    for module, distributions in metadata.packages_distributions().items():
        if installed.isdisjoint(map(canonicalize_name, distributions)):
            absent.append(module)
    assert {*extras.FULL_INSTALL, "onnx"} <= set(absent)

    def start(script, *arguments):
        return python("-c", HIDE_MODULES.format(absent=absent) + script, *arguments)

    return start


def run_each(small, commands):
    """Run the commands in one process, and return each one's status, output and errors."""
    output, _ = finished(small(RUN_EACH, json.dumps(commands)))
    return [json.loads(line) for line in output.splitlines()]


def test_it_asks_for_the_same_releases_as_the_full_install():
    optional = FULL["optional-dependencies"]
    assert set(SMALL["dependencies"]) <= {
        *FULL["dependencies"],
        *optional["export"],
        *optional["serve"],
    }
    assert SMALL["optional-dependencies"] == {name: optional[name] for name in ("heic", "video")}
    assert all(SMALL[key] == FULL[key] for key in ("name", "requires-python", "scripts"))


def test_all_leaves_out_video_whose_wheels_have_gpl_codecs():
    assert "video" not in Requirement(*FULL["optional-dependencies"]["all"]).extras


def test_heic_is_an_extra_of_it(small):
    ((status, _, errors),) = run_each(
        small, [["predict", CLASSIFIER, str(FIXTURES / "picture.heic")]]
    )
    assert status == 2
    assert 'pip install "./deploy[heic]"' in errors


def test_exports_give_the_full_installs_answers(small):
    save(scene(1002)[0], Path("new/a.png"))
    outputs = [
        "--csv=all.csv",
        "--coco=all.json",
        "--draw=drawn",
        "--dataset=draft",
        "--format=coco",
    ]
    deep = np.arange(32 * 32 * 3, dtype=np.uint16).reshape(32, 32, 3) + 30_000
    Path("deep.png").write_bytes(imagecodecs.png_encode(deep))
    tifffile.imwrite("deep.tif", deep, compression="lzw")
    commands = [
        ["predict", CLASSIFIER, "new", "--protocol", "ten-crop", "--ensemble", CLASSIFIER],
        ["predict", str(FIXTURES / "export-6.onnx"), "deep.png", "deep.tif"],
        ["predict", DETECTOR, "new", "--tiles", "64"],
        ["predict", str(FIXTURES / "detr-7.onnx"), "new", "--min-score", "0.01"],
        ["predict", SEGMENTER, "new", "--tiles", "64"],
        ["info", SEGMENTER],
        ["predict", DETECTOR, "draft/annotations/instances_default.json"],
        ["info", str(FIXTURES / "export-layers-1.onnx")],
        ["info", str(FIXTURES / "export-5.onnx")],
    ]
    pixel_outputs = ["--csv=areas.csv", "--masks=masks", "--draw=tinted"]
    writing = [
        ["predict", DETECTOR, "new", *outputs],
        ["predict", SEGMENTER, "new", *pixel_outputs],
    ]
    written = [(status, errors.count("Wrote")) for status, _, errors in run_each(small, writing)]
    assert written == [(0, 4), (0, 3)]
    assert [len(list(Path(name).iterdir())) for name in ("drawn", "masks", "tinted")] == [1, 1, 1]

    outcomes = run_each(small, [[*command, "--json"] for command in commands])
    for command, (status, output, errors) in zip(commands, outcomes, strict=True):
        assert status == 0, errors
        lines = [json.loads(line) for line in output.splitlines()]
        assert as_json(*command) == (lines if command[0] == "predict" else lines[0])


@pytest.mark.parametrize("export", [CLASSIFIER, DETECTOR], ids=["classifier", "detector"])
def test_an_export_without_a_table_of_layers_is_described_without_it(small, export):
    as_data, as_text = run_each(small, [["info", export, "--json"], ["info", export]])
    described = json.loads(as_data[1])
    assert "Export its model again" in described["notes"][0]
    uncounted = {"parameters": None, "macs": None, "layers": [], "notes": described["notes"]}
    assert described == as_json("info", export) | uncounted
    assert as_text[0] == 0
    assert described["architecture"] in as_text[1]


def test_whatever_needs_more_says_how_to_get_it(small):
    photo, full = str(save(scene(1002)[0], Path("a.png"))), 'pip install ".[all]"'
    Path("clip.mp4").touch()
    causes = [
        (["train", "photos"], full),
        (["eval", CLASSIFIER, "photos"], full),
        (["export", "resnet18", "--out", "a.onnx"], full),
        (["predict", str(FIXTURES / "run-1"), photo], full),
        (["serve", "resnet18"], full),
        (["info", "resnet18"], full),
        (["info"], full),
        (["predict", "typo.onnx", photo], "There is no model file"),
        (["predict", DETECTOR, photo, "--refine"], "the model that it came from"),
        (["predict", CLASSIFIER, photo, "--maps", "maps"], "the model that it came from"),
        (["predict", CLASSIFIER, "clip.mp4"], 'pip install "./deploy[video]"'),
    ]
    outcomes = run_each(small, [command for command, _ in causes])
    for (command, cause), (status, _, errors) in zip(causes, outcomes, strict=True):
        assert status == 2, command
        assert cause in errors, command


@needs_any_bytes_in_names
def test_an_export_whose_name_is_not_unicode_opens():
    copy = shutil.copy(CLASSIFIER, "caf\udce9.onnx")
    assert as_json("info", copy) == as_json("info", CLASSIFIER)


@pytest.mark.parametrize(
    "model", [CLASSIFIER, DETECTOR, SEGMENTER], ids=["classifier", "detector", "segmenter"]
)
def test_it_serves(small, model):
    photo = save(scene(1002)[0], Path("a.png"))
    process = small(STOPPABLE, "serve", model, "--port", 0)
    try:
        url = process.stderr.readline().split()[-1]
        with httpx.Client(base_url=url, timeout=60, trust_env=False) as client:
            files = {"file": ("a.png", photo.read_bytes())}
            answer = client.post("/predict?preview=true", files=files).json()
            assert answer["predictions"] == as_json("predict", model, photo)
            assert "resnetkit_images_total 1.0" in client.get("/metrics").text
        send_signal(process, TERMINATE)
        finished(process)
    finally:
        process.kill()
