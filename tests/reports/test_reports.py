"""The pages, in a real browser."""

import base64
import html
import os
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from box_helpers import coco, scenes
from helpers import FIXTURES, as_json, labelled, picture, resnet, save
from system_helpers import needs_dev_fd

import resnetkit
from resnetkit.config.card import EIGHT_BITS, Card, Preprocessing
from resnetkit.core.problems import Problem
from resnetkit.core.progress import Reporter
from resnetkit.data.pictures import base64_jpeg
from resnetkit.reports import render
from resnetkit.results import Findings, Match, Mistake, PicturedMistake
from resnetkit.tasks.classification.schemes import OneLabel, SeveralLabels
from resnetkit.weights import file
from resnetkit.workflows.models import load_model

pytestmark = pytest.mark.pages
NAMES = ("<script>document.title='ran'</script>", "=1+1", r"$\frac{$ 猫")
PHONE = 390
# The words in tables that are split over two lines, and the cells that do not fit on the screen.
CUT = """() => [...document.querySelectorAll("td, th")].flatMap((cell) => {
    const isOffScreen = cell.getBoundingClientRect().right > innerWidth;
    const faults = isOffScreen ? [`off screen: ${cell.innerText}`] : [];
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
# Each chart's source, and the factor by which the page has scaled it.
CHARTS = """() => [...document.images]
    .filter((image) => image.currentSrc.startsWith("data:image/svg"))
    .map((image) => [image.currentSrc, image.width / image.naturalWidth])"""
HIDDEN_ROWS = """() => [...document.querySelectorAll(".scroll:has(table)")]
    .filter((box) => box.scrollHeight > box.clientHeight + 1).length"""
PIXELS_IN_A_POINT = 4 / 3


def decoded(url):
    return base64.b64decode(url.partition(",")[2]).decode()


def smallest_chart_text(page):
    """In pixels on the screen."""
    sizes = [np.inf]
    for url, scale in page.evaluate(CHARTS):
        points = re.findall(r"font(?:-size)?: ([\d.]+)px", decoded(url))
        sizes.append(min(map(float, points)) * PIXELS_IN_A_POINT * scale)
    return min(sizes)


def all_text(path):
    """A page's source, with that of its charts."""
    source = Path(path).read_text(encoding="utf-8")
    return html.unescape(source) + "".join(map(decoded, re.findall(r'data:image/svg[^"]+', source)))


def show(browser, path, width=1100):
    """The page, once it is known to be whole, self-contained, readable and free of scripts."""
    page, requests = browser.new_page(viewport={"width": width, "height": 800}, offline=True), []
    page.on("request", lambda request: requests.append(request.url))
    address = Path(path).resolve().as_uri()
    page.goto(address)
    assert [url for url in requests if not url.startswith("data:")] == [address]
    assert page.locator("script").count() == 0
    assert page.evaluate(
        "document.images.length && [...document.images].every(image => image.naturalWidth > 0)"
    )
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.evaluate(CUT) == []
    assert smallest_chart_text(page) >= 10
    assert width > PHONE or page.evaluate(HIDDEN_ROWS) == 0
    return page


@pytest.mark.parametrize("width", [1100, PHONE])
def test_a_runs_report_keeps_names_as_text(browser, trained, tmp_path, width):
    rows = ["image\tlabel\tsplit", f"<i>gone.png\t{NAMES[0]}\ttrain"]
    for seed in range(90):
        save(picture(seed % 3, seed), tmp_path / f"{seed}.png")
        is_mislabelled = seed in (0, 89)
        label = NAMES[(seed + 1) % 3] if is_mislabelled else NAMES[seed % 3]
        rows.append(f"{seed}.png\t{label}\t{'train' if seed < 60 else 'val'}")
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
    other = resnetkit.train(photos, model=trained.run, steps=2, group=r"/(\d+)")
    compared = as_json("report", trained.run, other.run)["out"]
    text = show(browser, compared, PHONE).inner_text("body")
    assert all(
        part in text for part in (other.run, Path(trained.run).name, "adamw", "sgd", r"/(\d+)")
    )
    assert [page for page in (compared, other.report) if str(photos.parent) in all_text(page)] == []
    assert "min_area" not in text


def test_a_thousand_classes_stay_readable(browser):
    card = Card(
        architecture="resnet18",
        classes=[f"class {n}" for n in range(1000)],
        preprocessing=Preprocessing(size=32),
    )
    labels = np.arange(5000) % 1000
    answers = np.where(np.arange(5000) % 7, labels, (labels + 1) % 1000)
    rows = np.c_[answers, np.ones((5000, 2)), answers != labels]
    result = OneLabel().evaluate(card, "val", labelled([""] * 5000, labels), rows)
    Path("page.html").write_bytes(render.evaluation_page("many", result, Findings([], [])))
    page = show(browser, "page.html")
    assert "classes of the most frequent mistakes" in page.inner_text("body")
    assert page.evaluate("document.documentElement.scrollHeight") < 4000
    assert show(browser, "page.html", PHONE).get_by_text("Swipe the chart").is_visible()


@pytest.mark.parametrize("scheme", [OneLabel(), SeveralLabels()], ids=lambda scheme: scheme.task)
def test_long_names_and_counts_of_one_or_two_on_a_phone(browser, scheme):
    names = ("Tomato___Septoria_leaf_spot", "Alpro-Blueberry-Soyghurt", "Electrocardiograph")
    card = Card(
        architecture="resnet18",
        classes=names,
        preprocessing=Preprocessing(size=32),
        thresholds=(0.5,) * 3,
    )
    labels, logits = np.array([0, 0, 1]), 9 * np.eye(3)[[2, 2, 1]] - 4
    labels = labels if isinstance(scheme, OneLabel) else np.eye(3, dtype=bool)[labels]
    result = scheme.evaluate(
        card, "val", labelled([""] * 3, labels), scheme.rows(card, logits, labels)
    )
    result = replace(
        result,
        images=1,
        unknown_classes={"other": 1},
        problems=[Problem("missing", "a.jpg", "gone")],
    )
    pictured = PicturedMistake(Mistake("a.jpg", *names[:2], 0.9), base64_jpeg(picture(0, 0)))
    Path("page.html").write_bytes(render.evaluation_page("few", result, Findings([], [pictured])))
    text = show(browser, "page.html", PHONE).inner_text("body")
    assert all(
        part in text
        for part in (
            "on 1 validation image",
            "(1 image)",
            "1 finding about",
            "none of its 2 images",
        )
    )
    assert not re.search(r"\b1 (\w+ )?(images|findings)", text)


def test_a_detectors_report_says_first_what_it_finds(browser):
    coco(Path("boxes"), scenes(0, 4))
    result = resnetkit.eval(FIXTURES / "detector-1.onnx", "boxes", report="page.html")
    page, point = show(browser, "page.html", PHONE), result.operating_point
    first = page.locator("p").first.inner_text()
    recall, precision = f"{point.recall:.0%}", f"{point.precision:.0%}"
    assert first == f"It finds {recall} of the objects, and {precision} of its boxes are right"


def test_the_misses_start_with_the_weakest_class_and_each_gallery_says_that_it_is_cut(browser):
    """The model misses many large boxes labelled gem, and the one blob, which is small."""
    images = scenes(0, 12)["val"]
    for name, (image, objects) in images.items():
        gems = [(label, box) for label, box in objects if label == "gem"]
        images[name] = image, [*gems, ("gem", (0, 0, 80, 64)), ("gem", (2, 2, 78, 62))]
    images["s1000"][1].append(("blob", (0, 0, 6, 6)))
    result = resnetkit.eval(
        FIXTURES / "detector-1.onnx", coco(Path("boxes"), {"val": images}), report="page.html"
    )
    page = show(browser, "page.html", PHONE)
    missed = page.locator(".gallery").first.locator("figcaption > b:first-child").all_inner_texts()
    assert missed == ["blob"] + ["gem"] * 17
    total = sum(
        round(score.objects * (1 - score.recall)) for score in result.per_class if score.objects
    )
    assert page.locator(".extent").first.inner_text().startswith(f"This shows only 18 of {total}:")


def test_a_mistake_of_several_labels_shows_the_score_of_the_class_that_it_names(browser, tmp_path):
    """The table and the model are given by absolute paths, which the page must not show."""
    model = load_model(FIXTURES / "run-1/model.safetensors", Reporter())
    card = model.card.changed(task="multilabel", thresholds=(0.5, 0.5))
    weights = tmp_path / "several.safetensors"
    file.save(file.Model(card, model.network), weights)
    images = [save(picture(seed % 2, seed), tmp_path / f"{seed}.png") for seed in range(40)]
    rows = [f"{image},{['b', 'a', 'a b', 'a b'][seed % 4]}" for seed, image in enumerate(images)]
    Path("labels.csv").write_text(
        "\n".join(["image,labels", *rows, f"{tmp_path}/gone.png,a"]), encoding="utf-8"
    )
    resnetkit.eval(
        weights, tmp_path / "labels.csv", label_separator=" ", report="page.html", precision="fp32"
    )
    page, loaded = show(browser, "page.html", PHONE), resnetkit.load(weights, precision="fp32")
    captions = page.locator("figcaption").all_inner_texts()
    for caption in captions:
        label, percent, name = re.search(r"The score for (.) is (.*)%\.\n(.*)", caption).groups()
        scores = {score.label: score.score for score in loaded.predict(name)[0].top}
        assert float(percent) == pytest.approx(100 * scores[label], abs=0.06)
    assert len(captions) == 18
    assert "only 18 of" in page.inner_text(".extent")
    assert str(tmp_path) not in all_text("page.html")


def test_stored_runs_with_one_name_are_told_apart_without_their_folders(browser, tmp_path):
    runs = [
        shutil.copytree(FIXTURES / "run-1", tmp_path / f"my {name}/run")
        for name in ("first", "second")
    ]
    for compared, name in [(runs, "my second/run"), (runs[0], "run")]:
        out = resnetkit.report(compared).out
        assert name in show(browser, out, PHONE).inner_text("body")
        assert str(tmp_path) not in all_text(out)


def test_a_page_of_matches_says_how_many_it_shows(tmp_path, monkeypatch):
    monkeypatch.setattr(render, "MOST_PICTURED_MATCHES", 2)
    match = Match(str(save(picture(0, 0), tmp_path / "a.png")), 1)
    single, cut = (
        render.search_page("a.png", picture(0, 0), [match] * count, tmp_path, EIGHT_BITS)
        for count in (1, 3)
    )
    assert b"<h2>The best match</h2>" in single
    assert b"shows only" not in single
    assert b"shows only 2 of 3" in cut


def test_the_figures_open_with_their_result_in_plain_words(browser):
    printed = resnet("study", "figures", "--out", "figures").stdout
    page = show(browser, "figures/figures.html", PHONE)
    result, terms = page.locator("p").all_inner_texts()[:2]
    assert result == (
        "More layers made the plain network worse, both on its training images and on new ones: "
        "with 56 layers it got 13.4% of the new images wrong, and with 20 layers 9.5%. More layers "
        "made the residual network better on its training images, but not clearly so on new ones: "
        "with 56 layers it got 7.6% of the new images wrong, and with 20 layers 7.8%."
    )
    assert "A plain network is" in terms
    assert "A residual network (ResNet) is" in terms
    assert printed.startswith(f"{result}\n\n{terms}")


def test_a_studys_page(browser, photos):
    result = resnetkit.study(
        "responses", photos, depths=[8], steps=2, batch_size=8, set={"evaluations": 0}
    )
    assert result.conclusion in show(browser, result.report, PHONE).inner_text(".warning")
    assert str(photos.parent) not in all_text(result.report)


def test_a_page_of_matches_keeps_names_as_text(browser, trained, tmp_path):
    for seed, name in enumerate(["<b>bold", "=1+1"]):
        query = save(picture(0, seed), tmp_path / f"photos/{name}.png")
    resnetkit.index(trained.run, "photos", out="index")
    page = show(
        browser, as_json("search", "index", query, "--report", "page.html")["report"], PHONE
    )
    assert page.locator("figcaption small").all_inner_texts() == ["=1+1.png", "<b>bold.png"]
    assert str(tmp_path) not in all_text("page.html")


@needs_dev_fd
def test_a_query_from_a_pipe_has_its_picture(browser, trained, tmp_path):
    query = save(picture(0, 0), tmp_path / "photos/a.png")
    resnetkit.index(trained.run, "photos", out="index")
    reading, writing = os.pipe()
    with os.fdopen(reading, "rb"):
        with os.fdopen(writing, "wb") as pipe:
            pipe.write(query.read_bytes())
        resnetkit.search("index", f"/dev/fd/{reading}", report="page.html")
    query_picture = show(browser, "page.html").get_by_alt_text("searched for")
    assert query_picture.evaluate("image => image.naturalWidth") == 160


@pytest.mark.parametrize("width", [1100, PHONE])
def test_the_pages_of_check_fit_the_screen_and_keep_names_as_text(browser, tmp_path, width):
    rows = ["image\tlabel"]
    for number, name in enumerate(NAMES):
        save(picture(number, 0), tmp_path / f"{number}.png")
        rows.append(f"{number}.png\t{name}")
    Path("labels.tsv").write_text("\n".join(rows), encoding="utf-8")
    page = show(browser, resnetkit.check("labels.tsv", report="classes.html").report, width)
    assert set(page.locator("section h3").all_inner_texts()) == set(NAMES)

    wide = picture(0, 0, (900, 400)), [("gem", (10, 10, 300, 300))]
    boxes = coco(Path("boxes"), {"train": {"0": wide, "1": wide}})
    page = show(browser, resnetkit.check(boxes, task="segment", report="boxes.html").report, width)
    assert page.locator("figure").count() == 2
