"""The manual's examples run, its commands parse, and its links lead somewhere."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch
import typer
from helpers import ROOT, as_json, code_blocks, picture, save, text_of

import resnetkit
from resnetkit.cli.commands import app
from resnetkit.config import settings
from resnetkit.tasks import registry

MANUAL = sorted(ROOT.glob("docs/*.md"))
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *MANUAL, *ROOT.glob("src/**/README.md")]
COMMANDS = typer.main.get_command(app).commands

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page):
    """Return the text of a page without its blocks of code."""
    return re.sub(r"```.*?```", "", text_of(page), flags=re.DOTALL)


def anchors(page):
    """Return the anchors that GitHub gives to a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def local_links(page):
    """Return the targets of a page's links and images, apart from those on other sites."""
    text = prose(page)
    targets = re.findall(r"\]\(([^)]+)\)", text) + re.findall(r'src="([^"]+)"', text)
    return [target for target in targets if not target.startswith("http")]


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


def parse(line):
    """Parse a command line and its `--set` values without running it. Raises on a mistake."""
    _, name, *arguments = shlex.split(line, comments=True)
    context = COMMANDS[name].make_context(name, arguments)
    settings.parse({}, list(context.params.get("set") or ()), registry.setting_fields())


def test_every_command_in_the_manual_parses():
    lines = []
    for page in PAGES:
        for block in code_blocks(page, "sh"):
            lines += [line for line in block.splitlines() if line.startswith("resnet ")]
    assert len(lines) > 50
    for line in lines:
        parse(line)


@pytest.mark.parametrize("name", COMMANDS)
def test_the_example_in_each_help_parses(name):
    example = COMMANDS[name].epilog.removeprefix("Example: ")
    assert example.split()[:2] == ["resnet", name]
    parse(example)


@each_page
def test_every_link_and_anchor_resolves(page):
    assert [link for link in local_links(page) if not resolves(page, link)] == []


@each_page
def test_every_setting_that_a_page_names_exists(page):
    named = set(re.findall(r"--set (\w+)=", prose(page))) - {"KEY"}
    assert named <= set(registry.setting_fields())


def test_the_readme_links_to_every_page():
    assert {f"docs/{page.name}" for page in MANUAL} <= set(local_links(ROOT / "README.md"))


def test_the_pages_that_the_source_names_exist():
    named = set()
    for path in [ROOT / "Dockerfile", *ROOT.glob("src/**/*.py"), *ROOT.glob("benchmarks/*.py")]:
        named.update(re.findall(r"docs/[\w-]+\.md", text_of(path)))
    assert named
    assert [name for name in named if not (ROOT / name).is_file()] == []


@pytest.mark.parametrize(("page", "folder"), [("paper.md", "src/resnetkit"), ("benchmarks.md", "")])
def test_the_source_files_that_a_page_names_exist(page, folder):
    paths = re.findall(r"`([\w/]+\.py)", prose(ROOT / "docs" / page))
    assert len(paths) > 10
    assert [path for path in paths if not (ROOT / folder / path).is_file()] == []


def test_a_network_from_the_users_own_loop_converts():
    page = ROOT / "docs/weights.md"
    variables = {}
    torch.manual_seed(0)
    exec(code_blocks(page, "python")[0], variables)
    as_json(*shlex.split(code_blocks(page, "sh")[-1])[1:])
    network, images = variables["network"].eval(), variables["images"]
    assert resnetkit.load("mine.safetensors").module(images).equal(network(images))


def test_the_example_of_accelerating():
    variables = {}
    exec(code_blocks(ROOT / "docs/research.md", "python")[0], variables)
    assert len(variables["optimizer"].state) == len(list(variables["network"].parameters()))


def test_a_loaded_module_gives_the_models_scores_and_takes_a_new_head():
    variables = {"torch": torch, "resnetkit": resnetkit}
    torch.manual_seed(0)
    exec(code_blocks(ROOT / "docs/weights.md", "python")[1], variables)
    model, logits = variables["model"], variables["logits"][0]
    expected = dict(zip(model.classes, logits.softmax(0).tolist(), strict=True))

    image = (variables["pixels"][0] * 255).round().byte().permute(1, 2, 0).numpy()
    (answer,) = resnetkit.load("cifar-resnet20", precision="fp32").predict(image, top=10)
    assert {score.label: score.score for score in answer.top} == pytest.approx(expected, abs=0.01)
    assert model.module(torch.randn(8, 3, 32, 32)).shape == (8, 5)


def test_the_example_of_predicting(trained, capsys):
    shutil.copytree(trained.run, "runs/photos-1")
    for label in (1, 2):
        save(picture(label, 0), Path(f"new/{label}.jpg"))
    exec(code_blocks(ROOT / "docs/classification.md", "python")[0], {})
    printed = [line.split()[:2] for line in capsys.readouterr().out.splitlines()]
    assert printed == [["new/1.jpg", "b"], ["new/2.jpg", "c"]]
