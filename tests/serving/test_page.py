"""The server's page, in a real browser."""

import base64
import io
from dataclasses import replace
from pathlib import Path

import numpy as np
import pixel_helpers
import pytest
from box_helpers import CROWD, CROWD_SIZE, scene, white_share
from helpers import FIXTURES, model_file, picture
from PIL import Image
from playwright.sync_api import expect
from serving_helpers import LIMITS, NAMES, batcher_of, encoded, files, held, jpeg, serving

from resnetkit.data.decode import decode
from resnetkit.tasks.detection import drawing
from resnetkit.tasks.detection.predictor import Detections

DETECTOR = FIXTURES / "detector-1.onnx"
PHOTO, OBJECTS = scene(1002)[0].resize((400, 320)), scene(1002)[1]
CORNERS = """elements => elements
    .map(element => element.getBoundingClientRect())
    .map(box => [box.left, box.top, box.right, box.bottom])"""
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def batcher(tmp_path_factory):
    path = tmp_path_factory.mktemp("served") / "model.safetensors"
    model_file(path, classes=NAMES)
    return batcher_of(path)


@pytest.fixture(scope="module")
def locked(batcher):
    with serving(batcher) as client:
        yield client


@pytest.fixture(scope="module")
def detector():
    with serving(batcher_of(DETECTOR), replace(LIMITS, request_bytes=10**6), token=None) as client:
        yield client


@pytest.fixture(scope="module")
def tab(browser):
    return browser.new_page(viewport={"width": 1000, "height": 900})


@pytest.fixture
def page(tab):
    """A script's error fails the test."""
    errors = []

    def listener(error):
        errors.append(error)

    tab.on("pageerror", listener)
    yield tab
    tab.remove_listener("pageerror", listener)
    tab.unroute_all()
    assert errors == []


def drop(page, contents):
    """Files by their names, dropped as from the desktop. A content of None is a folder."""
    for name, content in contents.items():
        if content is None:
            Path(name).mkdir()
        else:
            Path(name).write_bytes(content)
    data = {
        "items": [],
        "files": [str(Path(name).resolve()) for name in contents],
        "dragOperationsMask": 1,
    }
    session = page.context.new_cdp_session(page)
    for kind in ("dragEnter", "dragOver", "drop"):
        session.send("Input.dispatchDragEvent", {"type": kind, "x": 200, "y": 150, "data": data})


def enter_token(page, token):
    page.fill("#token", token)
    page.press("#token", "Enter")


def test_the_page_labels_a_dropped_photo_and_loads_nothing_from_elsewhere(locked, browser):
    page = browser.new_page(viewport={"width": 390, "height": 800})
    requests = []
    address = str(locked.base_url)
    page.on("request", lambda request: requests.append(request.url))
    page.goto(address)
    page.set_input_files("#files", {"name": "<i>.jpg", "mimeType": "image/jpeg", "buffer": jpeg()})
    enter_token(page, "secret")  # which shows only once the server has asked for it
    page.wait_for_selector("tr")
    text = page.locator("article").first.inner_text()
    (expected,) = locked.post("/predict", files=files(jpeg())).json()["predictions"]
    assert all(part in text for part in ("<i>.jpg", NAMES[0], f"{expected['score']:.1%}"))
    assert all(url.startswith((address, "data:")) for url in requests)
    assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_a_wrong_token_is_called_wrong_and_the_photos_go_once_it_is_right(locked, page):
    page.goto(str(locked.base_url))
    drop(page, {"a.jpg": jpeg(0), "b.jpg": jpeg(1)})
    expect(page.locator("article p")).to_have_text(["Waiting for the token."] * 2)
    for token, message in [("wrong", "Wrong token."), ("", ""), ("пароль", "Wrong token.")]:
        enter_token(page, token)
        expect(page.locator("#locked p")).to_have_text(message)
    enter_token(page, "secret")
    expect(page.locator("tr")).to_have_count(2 * len(NAMES))
    expect(page.locator("#locked")).to_be_hidden()


def test_the_right_token_removes_the_form_though_only_a_text_file_waits(locked, page):
    page.goto(str(locked.base_url))
    drop(page, {"notes.txt": b"text"})
    enter_token(page, "wrong")
    expect(page.locator("#locked p")).to_have_text("Wrong token.")
    enter_token(page, "secret")
    expect(page.locator("article p")).to_contain_text("not an image")
    expect(page.locator("#locked")).to_be_hidden()


def test_tags_leave_small_objects_visible_at_any_width(browser):
    batcher, page = batcher_of(FIXTURES / "detr-7.onnx"), browser.new_page()
    batcher.predictor.detect = lambda picture: Detections(CROWD)
    with serving(batcher, token=None) as client:
        page.goto(str(client.base_url))
        drop(page, {"a.png": encoded(Image.new("RGB", CROWD_SIZE, "white"), "PNG")})
        expect(page.locator("figure span")).to_have_count(len(CROWD))
    for width in (1000, 390):
        page.set_viewport_size({"width": width, "height": 900})
        screenshot = Image.open(io.BytesIO(page.screenshot()))
        boxes = page.locator("figure span").evaluate_all(CORNERS)
        assert min(white_share(screenshot, box) for box in boxes) > 0.85
        assert "alone 50%" in page.locator("figure b:visible").all_inner_texts()
    assert page.locator("figure span").first.get_attribute("title") == "crowded 90%"


def rotated(kind):
    exif = Image.Exif()
    exif[0x0112] = 6
    return encoded(PHOTO.transpose(Image.Transpose.ROTATE_90), kind, exif=exif.tobytes())


def test_each_format_is_shown_upright_with_its_boxes_on_the_objects(detector, page):
    contents = {
        f"rotated.{kind}": rotated(kind) for kind in ("webp", "tiff", "jpeg", "png", "avif")
    }
    contents |= {f"plain.{kind}": encoded(PHOTO, kind) for kind in ("ppm", "bmp", "gif")}
    page.goto(str(detector.base_url))
    drop(page, contents)
    expect(page.locator("table:has(tr)")).to_have_count(len(contents))
    truth = sorted([5 * value for value in box] for _, box in OBJECTS)
    for card in page.locator("article").all():
        picture, *frames = card.locator("img, figure span").evaluate_all(CORNERS)
        assert sorted(np.subtract(frames, picture[:2] * 2).tolist()) == [
            pytest.approx(box, abs=25) for box in truth
        ]
        source = base64.b64decode(card.locator("img").get_attribute("src").partition(",")[2])
        assert np.abs(np.asarray(Image.open(io.BytesIO(source)), float) - PHOTO).mean() < 5


def test_a_heic_photo_has_a_picture(detector, page):
    page.goto(str(detector.base_url))
    drop(page, {"a.heic": (FIXTURES / "picture.heic").read_bytes()})
    size = page.locator("img").evaluate("image => [image.naturalWidth, image.naturalHeight]")
    assert tuple(size) == decode(FIXTURES / "picture.heic").size


def test_boxes_are_in_place_with_their_classes_colours_and_counts(detector, page):
    both_classes = next(
        image for image, objects in map(scene, range(1000, 1010)) if len(dict(objects)) == 2
    )
    content = encoded(both_classes.resize((1000, 800)), "JPEG")  # which the page shows smaller
    (found,) = detector.post("/predict", files=files(content)).json()["predictions"]
    page.goto(str(detector.base_url))
    drop(page, {"a.jpg": content, "empty.png": encoded(scene(5, count=0)[0], "PNG")})
    expect(page.locator("article p")).to_have_text(["", "No objects found."])
    picture, *frames = (
        page.locator("article").first.locator("img, figure span").evaluate_all(CORNERS)
    )
    in_original = np.subtract(frames, picture[:2] * 2) * 1000 / (picture[2] - picture[0])
    assert in_original.tolist() == [pytest.approx(one["box"], abs=1) for one in found["objects"]]
    labels = [f"{one['label']} {one['score']:.0%}" for one in found["objects"]]
    assert page.locator("figure span").all_inner_texts() == labels
    assert page.locator("tr").all_inner_texts() == [
        f"{label}\t{count}\t{found['areas'][label]:,} px"
        for label, count in found["counts"].items()
    ]
    colours = page.locator("figure span").evaluate_all(
        "all => all.map(one => getComputedStyle(one).outlineColor)"
    )
    assert (
        len(set(colours))
        == len({(one["label"], c) for one, c in zip(found["objects"], colours, strict=True)})
        == 2
    )


def test_classes_of_pixels_are_tinted_and_listed_with_their_areas(page):
    image, labels = pixel_helpers.scene(1002)
    content = encoded(image, "PNG")
    with serving(batcher_of(FIXTURES / "semantic-7.onnx"), token=None) as client:
        answer = client.post("/predict?preview=true", files=files(content)).json()
        page.goto(str(client.base_url))
        drop(page, {"a.png": content})
        expect(page.locator("tr")).to_have_count(3)
    (prediction,), (preview,) = answer["predictions"], answer["previews"]
    assert page.locator("tr").all_inner_texts() == [
        f"{label}\t{area:,} px\t{area / labels.size:.1%}"
        for label, area in prediction["areas"].items()
    ]
    assert page.locator("article img").get_attribute("src").endswith(preview["jpeg"])
    shown = np.asarray(Image.open(io.BytesIO(base64.b64decode(preview["jpeg"]))))
    colour = list(bytes.fromhex(preview["colours"]["disc"][1:]))
    halfway = np.mean([colour, pixel_helpers.COLOURS[1]], 0)
    assert np.median(shown[labels == 1], 0) == pytest.approx(halfway, abs=25)


def test_the_masks_of_objects_are_tinted_in_the_colours_of_their_boxes(detector, page):
    content = encoded(PHOTO, "PNG")
    answer = detector.post("/predict?preview=true", files=files(content)).json()
    (prediction,), (preview,) = answer["predictions"], answer["previews"]
    found = prediction["objects"][0]
    page.goto(str(detector.base_url))
    drop(page, {"a.png": content})
    colour = tuple(bytes.fromhex(preview["colours"][found["label"]][1:]))
    expect(page.locator("figure span").first).to_have_css("outline-color", f"rgb{colour}")

    shown = Image.open(io.BytesIO(base64.b64decode(preview["jpeg"])))
    centre = tuple(np.reshape(found["box"], (2, 2)).mean(0).round().astype(int).tolist())
    opacity = drawing.MASK_OPACITY / 255
    tint = np.average([colour, PHOTO.getpixel(centre)], 0, [opacity, 1 - opacity])
    assert shown.getpixel(centre) == pytest.approx(tint, abs=8)
    assert PHOTO.getpixel(centre) != pytest.approx(tint, abs=8)


def test_waiting_photos_are_shown_and_a_folder_and_a_text_file_are_explained(batcher, locked, page):
    page.goto(str(locked.base_url))
    page.evaluate("document.querySelector('#token').value = 'secret'")
    with held(batcher):
        drop(page, {"a.jpg": jpeg(), "holiday": None, "notes.txt": b"text"})
        expect(page.locator("article p")).to_contain_text(
            ["Working", "This is a folder", "Waiting"]
        )
    expect(page.locator("article p").last).to_contain_text("not an image")
    assert page.locator("tr").count() == len(NAMES)
    assert page.locator("article button:visible").count() == 0


def test_a_proxys_error_and_a_stopped_server_are_explained_and_can_be_tried_again(page):
    with serving(batcher_of(DETECTOR), token=None) as client:
        page.goto(str(client.base_url))
        page.route(
            "**/predict*",
            lambda route: route.fulfill(status=502, content_type="text/html", body="<h1>Bad"),
        )
        drop(page, {"a.png": encoded(PHOTO, "PNG")})
        expect(page.locator("article p")).to_contain_text("status 502")
        page.unroute_all()
    page.get_by_text("Try again").click()
    expect(page.locator("article p")).to_contain_text("The server does not answer")
    with serving(batcher_of(DETECTOR), token=None, port=client.base_url.port):
        page.get_by_text("Try again").click()
        expect(page.locator("figure span")).to_have_count(2)


def test_an_unfamiliar_photo_gets_a_warning_beside_its_labels(page):
    photos = {
        "usual.png": encoded(picture(0, 900), "PNG"),
        "strange.png": encoded(picture(3, 0), "PNG"),
    }
    with serving(batcher_of(FIXTURES / "classifier-4.safetensors"), token=None) as client:
        answers = client.post("/predict", files=files(*photos.values())).json()["predictions"]
        page.goto(str(client.base_url))
        drop(page, photos)
        expect(page.locator("tr")).to_have_count(4)
    assert [answer["unfamiliar"] for answer in answers] == [False, True]
    assert page.locator("article", has_text="Unfamiliar").locator("h2").all_inner_texts() == [
        "strange.png"
    ]
