"""The manual's examples run, its commands parse, and its links lead somewhere."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch
import typer
from helpers import as_json, picture, save

import resnetkit
from resnetkit.cli.commands import app
from resnetkit.config import settings
from resnetkit.tasks import registry

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
COMMANDS = typer.main.get_command(app).commands


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def parse(line):
    _, name, *arguments = shlex.split(line, comments=True)
    settings.parse(
        {},
        list(COMMANDS[name].make_context(name, arguments).params.get("set") or ()),
        registry.setting_fields(),
    )


def test_every_command_in_the_manual_and_the_help_parses():
    lines = [line for page in PAGES for block in blocks(page, "sh") for line in block.splitlines()]
    examples = [command.epilog.removeprefix("Example: ") for command in COMMANDS.values()]
    assert [example.split()[1] for example in examples] == list(COMMANDS)
    for line in [*examples, *(line for line in lines if line.startswith("resnet "))]:
        parse(line)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(
        r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")
    ):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]


def test_the_map_of_the_paper_names_files_that_exist():
    paths = re.findall(r"`([\w/]+\.py)`", (ROOT / "docs/paper.md").read_text(encoding="utf-8"))
    assert len(paths) > 20
    assert [path for path in paths if not (ROOT / "src/resnetkit" / path).is_file()] == []


def test_the_own_loop_and_back_again():
    page, names = ROOT / "docs/pytorch.md", {}
    training, reusing = blocks(page, "python")
    torch.manual_seed(0)
    exec(training, names)
    as_json(*shlex.split(blocks(page, "sh")[0])[1:])
    loaded = resnetkit.load("mine.safetensors")
    assert loaded.module(names["images"]).equal(names["network"].eval()(names["images"]))
    exec(reusing, names)
    image = (names["pixels"][0] * 255).round().byte().permute(1, 2, 0).numpy()
    (answer,) = resnetkit.load("cifar-resnet20", precision="fp32").predict(image, top=10)
    scores = dict(zip(names["model"].classes, names["logits"][0].softmax(0).tolist(), strict=True))
    assert {one.label: one.score for one in answer.top} == pytest.approx(scores, abs=0.01)
    assert names["model"].module(names["images"]).shape == (8, 5)


def test_using_a_model(tmp_path, trained, capsys):
    shutil.copytree(trained.run, "runs/photos-1")
    for number in (1, 2):
        save(picture(number, 0), tmp_path / f"new/{number}.jpg")
    exec(blocks(ROOT / "docs/photos.md", "python")[0], {})
    assert [line.split()[:2] for line in capsys.readouterr().out.splitlines()] == [
        ["new/1.jpg", "b"],
        ["new/2.jpg", "c"],
    ]
