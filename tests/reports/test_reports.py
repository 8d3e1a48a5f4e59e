"""The pages, in a real browser."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from box_helpers import coco, scenes
from helpers import FIXTURES, as_json, labelled, picture, save

import resnetkit
from resnetkit.config.card import Card, Preprocessing
from resnetkit.core.problems import Problem
from resnetkit.data.transforms.embedding import embedded
from resnetkit.reports import render
from resnetkit.results import Findings, Match, Mistake, Pictured
from resnetkit.tasks.classification.one_label import OneLabel
from resnetkit.tasks.classification.several_labels import SeveralLabels

pytestmark = pytest.mark.pages
NAMES = ("<script>document.title='ran'</script>", "=1+1", r"$\frac{$ 猫")
PHONE = 390
# The words in tables that are split over two lines, and the cells that do not fit on the screen.
CUT = """() => [...document.querySelectorAll("td, th")].flatMap((cell) => {
    const faults = cell.getBoundingClientRect().right > innerWidth ? [`off screen: ${cell.innerText}`] : [];
    for (const text of [...cell.childNodes].filter((node) => node.nodeType === Node.TEXT_NODE)) {
        for (const word of text.data.matchAll(/\\w{1,30}/g)) {
            const range = new Range();
            range.setStart(text, word.index);
            range.setEnd(text, word.index + word[0].length);
            if (range.getClientRects().length > 1) faults.push(`split: ${word[0]}`);
        }
    }
    return faults;
})"""


def show(browser, path, width=1100):
    """The page, once it is known to be whole, self-contained and free of scripts."""
    page, requests = browser.new_page(viewport={"width": width, "height": 800}, offline=True), []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(address := Path(path).resolve().as_uri())
    assert [url for url in requests if not url.startswith("data:")] == [address]
    assert page.locator("script").count() == 0
    assert page.evaluate("document.images.length && [...document.images].every(image => image.naturalWidth > 0)")
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.evaluate(CUT) == []
    return page


@pytest.mark.parametrize("width", [1100, PHONE])
def test_a_runs_report_keeps_names_as_text(browser, trained, tmp_path, width):
    rows = ["image\tlabel\tsplit", f"<i>gone.png\t{NAMES[0]}\ttrain"]
    for seed in range(90):
        save(picture(seed % 3, seed), tmp_path / f"{seed}.png")
        rows.append(f"{seed}.png\t{NAMES[(seed + (seed in (0, 89))) % 3]}\t{'train' if seed < 60 else 'val'}")
    Path("labels.tsv").write_text("\n".join(rows), encoding="utf-8")
    result = resnetkit.train("labels.tsv", model=trained.run, steps=3)
    page = show(browser, result.report, width)
    assert f"{result.top1:.1%}" in page.inner_text(".headline")
    assert all(name in page.inner_text("body") for name in (*NAMES, "<i>gone.png"))
    mistakes, label_errors = page.locator(".gallery").all()
    assert "89.png" in mistakes.inner_text()
    assert mistakes.get_by_alt_text("where the model looked").count() > 0
    assert "0.png" in label_errors.locator("figure").first.inner_text()


def test_a_comparison_shows_what_differs(browser, photos, trained):
    other = resnetkit.train(photos, model=trained.run, steps=2)
    text = show(browser, as_json("report", trained.run, other.run)["out"], PHONE).inner_text("body")
    assert all(part in text for part in (other.run, "adamw", "sgd"))
    assert "min_area" not in text


def test_a_thousand_classes_stay_readable(browser):
    card = Card(
        architecture="resnet18", classes=[f"class {n}" for n in range(1000)], preprocessing=Preprocessing(size=32)
    )
    labels = np.arange(5000) % 1000
    answers = np.where(np.arange(5000) % 7, labels, (labels + 1) % 1000)
    rows = np.c_[answers, np.ones((5000, 2)), answers != labels]
    result = OneLabel().evaluate(card, "val", labelled([""] * 5000, labels), rows)
    Path("page.html").write_bytes(render.evaluation_page("many", result, Findings([], [])))
    page = show(browser, "page.html")
    assert "classes of the most frequent mistakes" in page.inner_text("body")
    assert page.evaluate("document.documentElement.scrollHeight") < 4000


@pytest.mark.parametrize("scheme", [OneLabel(), SeveralLabels()], ids=lambda scheme: scheme.task)
def test_long_names_and_counts_of_one_or_two_on_a_phone(browser, scheme):
    names = ("Tomato___Septoria_leaf_spot", "Alpro-Blueberry-Soyghurt", "Electrocardiograph")
    card = Card(architecture="resnet18", classes=names, preprocessing=Preprocessing(size=32), thresholds=(0.5,) * 3)
    labels, logits = np.array([0, 0, 1]), 9 * np.eye(3)[[2, 2, 1]] - 4
    labels = labels if isinstance(scheme, OneLabel) else np.eye(3, dtype=bool)[labels]
    result = scheme.evaluate(card, "val", labelled([""] * 3, labels), scheme.results(card, logits, labels))
    result = replace(result, images=1, unknown_classes={"other": 1}, problems=[Problem("missing", "a.jpg", "gone")])
    pictured = Pictured(Mistake("a.jpg", *names[:2], 0.9), embedded(picture(0, 0)))
    Path("page.html").write_bytes(render.evaluation_page("few", result, Findings([], [pictured])))
    text = show(browser, "page.html", PHONE).inner_text("body")
    assert all(
        part in text for part in ("on 1 validation image", "(1 image)", "1 finding about", "none of its 2 images")
    )
    assert not re.search(r"\b1 (\w+ )?(images|findings)", text)


def test_a_detectors_report_says_first_what_it_finds(browser):
    coco(Path("boxes"), scenes(0, 4))
    result = resnetkit.eval(FIXTURES / "detector-1.onnx", "boxes", report="page.html")
    page, point = show(browser, "page.html", PHONE), result.operating_point
    first = page.locator("p").first.inner_text()
    assert first == f"It finds {point.recall:.0%} of the objects, and {point.precision:.0%} of its boxes are right"


def test_a_single_match_is_the_best_match(tmp_path):
    query = save(picture(0, 0), tmp_path / "a.png")
    assert b"<h2>The best match</h2>" in render.search_page(query, [Match(str(query), 1)])


def test_a_studys_page(browser, photos):
    result = resnetkit.study("responses", photos, depths=[8], steps=2, batch_size=8, set={"evaluations": 0})
    assert result.conclusion in show(browser, result.report, PHONE).inner_text(".warning")


def test_a_page_of_matches_keeps_names_as_text(browser, trained, tmp_path):
    for seed, name in enumerate(["<b>bold", "=1+1"]):
        query = save(picture(0, seed), tmp_path / f"photos/{name}.png")
    resnetkit.index(trained.run, "photos", out="index")
    page = show(browser, as_json("search", "index", query, "--report", "page.html")["report"], PHONE)
    assert [text.rpartition("/")[2] for text in page.locator("figcaption").all_inner_texts()] == [
        "=1+1.png",
        "<b>bold.png",
    ]
