"""Commands do without the slow imports that they do not need."""

from pathlib import Path

import pytest
from helpers import FIXTURES, finished, picture, python, save

WITHOUT = """
import sys
sys.modules.update(dict.fromkeys(sys.argv.pop(1).split()))
from resnetkit.core import extras
extras.FULL_INSTALL = ()
from resnetkit.cli import main
main()
"""


def run_without(modules, *arguments, status=0):
    """Run a command in which importing any of `modules` fails. Return its output and its errors."""
    return finished(python("-c", WITHOUT, modules, *arguments), status)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("train missing", "no file, folder or data set"),
        ("train {photos} --epochs 0", "'epochs' cannot be"),
        ("train {photos} --out used", "already used"),
        ("train {photos} --task detect", "boxes"),
        ("train {photos} --model runs/missing", "no model file or run folder"),
        ("eval missing.safetensors {photos}", "no model file or run folder"),
        ("predict runs/missing {photos}", "no model file or run folder"),
        ("study degradation", "needs DATA"),
        ("info resnot18", "resnet18"),
    ],
)
def test_mistakes_are_refused_without_torch(photos, line, cause):
    save(picture(0, 0), Path("used/photo.png"))
    arguments = [word.format(photos=photos) for word in line.split()]
    _, errors = run_without("torch", *arguments, status=2)
    assert cause in errors


def test_the_known_names_are_listed_without_torch():
    assert "resnet50_clip" in run_without("torch", "info")[0]


def test_the_packaged_study_is_drawn_without_torch():
    run_without("torch", "study", "figures", "--out", "figures")
    assert Path("figures/figure-6.svg").is_file()


@pytest.mark.parametrize("model", ["resnet50_clip", FIXTURES / "run-1", FIXTURES / "export-1.onnx"])
def test_a_classifiers_layers_are_counted_without_torchs_compiler(model):
    assert "conv2" in run_without("torch._dynamo torchvision sympy", "info", model)[0]


def test_scoring_without_a_report_does_without_matplotlib(trained, photos):
    assert "accuracy" in run_without("matplotlib torch._dynamo", "eval", trained.run, photos)[0]
