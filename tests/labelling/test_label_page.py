"""The labelling page in a real browser."""

from pathlib import Path

from helpers import picture, python, save
from labelling_helpers import heap, labelling, let_poll, press, rows, settled, shown
from mock_sites import folder_site
from playwright.sync_api import expect


def name_class(page, name):
    page.keyboard.press("n")
    page.keyboard.insert_text(name)
    press(page, "Enter")


def test_keys_undo_and_a_reload(tabs, backbone):
    with labelling(heap("photos", 90), backbone) as client:
        page, colours = tabs(client.base_url), []
        first = shown(page)
        for name in first:
            colour = Path(name).name[0]
            if colour in colours:
                press(page, str(colours.index(colour) + 1))
            else:
                name_class(page, f"colour {colour}")
                colours.append(colour)
        expect(page.locator("#grid")).to_have_attribute("data-kind", "teach")
        start = {name: f"colour {Path(name).name[0]}" for name in first}
        assert rows() == start

        second = shown(page)
        press(page, "Enter", "s", "Shift+ArrowRight", "3")
        chosen = {second[0]: f"colour {Path(second[0]).name[0]}"} | dict.fromkeys(
            second[2:4], f"colour {colours[2]}"
        )
        assert rows() == start | chosen
        expect(page.locator("figure.done")).to_have_count(4)
        page.reload()
        settled(page)
        assert not set(second[:4]) & set(shown(page))
        press(page, "z", "z", "z")
        assert (rows(), shown(page)) == (start, second)
        expect(page.locator("figure.done")).to_have_count(0)

        press(page, "a")
        expect(page.locator("#grid")).to_have_attribute("data-kind", "check")
        assert "colour" not in page.inner_text("#grid")
        keys = [str(colours.index(Path(name).name[0]) + 1) for name in shown(page)]
        page.keyboard.type("".join(keys))  # no waiting
        settled(page)
        expect(page.locator("#estimate")).to_contain_text("12 of your 12")
        assert len(rows()) == 36

        page.get_by_label("Rename colour 0").click()
        page.keyboard.insert_text("red")
        press(page, "Enter")
        assert set(rows().values()) == {"red", "colour 1", "colour 2"}
        press(page, "z")
        assert set(rows().values()) == {"colour 0", "colour 1", "colour 2"}


def test_names_stay_text(tabs, backbone):
    hostile = "<img src=x onerror=alert(1)>"
    for number, name in enumerate([f"{hostile}.png", "a#b?c&name=%41+.tif", "__proto__.png"]):
        save(picture(0, number), Path("photos", name))
    with labelling("photos", backbone) as client:
        page = tabs(client.base_url)
        name_class(page, hostile)
        name_class(page, "#N/A")
        expect(page.locator("#problem")).to_contain_text("Choose another name")
        press(page, "Escape")
        name_class(page, "__proto__")
        expect(page.locator("figure.done").first).to_have_text(f"✓ {hostile}")
        page.wait_for_load_state("networkidle")
        assert (
            page.eval_on_selector_all(
                "#grid img, aside img", "all => all.map(one => one.naturalWidth)"
            )
            == [40] * 3
        )
        press(page, "1")
        expect(page.locator("#about")).to_contain_text("Every photo has been labelled")


def test_a_kill_loses_nothing_that_was_shown_as_done(tabs, backbone):
    options = ["--out", "labels.csv", "--model", backbone, "--port", 0, "--backend", "torch"]
    process = python("-m", "resnetkit", "label", heap("photos", 30), *options)
    try:
        address = next(line for line in process.stderr if "Label at" in line).split()[-1]
        assert address.startswith("http://127.0.0.1:")
        page = tabs(address)
        name_class(page, "kept")
        press(page, "1")
    finally:
        process.kill()
        process.communicate()
    names = shown(page)
    press(page, "1")
    expect(page.locator("#problem")).to_contain_text("The server does not answer")
    expect(page.locator("figure.done")).to_have_count(2)
    assert rows() == dict.fromkeys(names[:2], "kept")
    with labelling("photos", backbone, port=int(address.rpartition(":")[2])):
        let_poll(page)
        press(page, "Escape")
        expect(page.locator("#problem")).to_be_hidden()
        press(page, "z", "1", "1")
    assert rows() == dict.fromkeys(names[:3], "kept")


def test_another_sites_page_can_neither_read_nor_write(browser, backbone, tmp_path):
    attempts = """async (address) => {
        const image = Object.assign(new Image(), {src: `${address}/photo?name=0-0.png`});
        const post = (mode, type) => fetch(`${address}/classes`, {
            method: "POST", mode, headers: {"Content-Type": type},
            body: '{"old": null, "new": "planted"}',
        }).then((response) => response.text());
        const outcomes = await Promise.allSettled([
            image.decode(), post("cors", "application/json"), post("no-cors", "text/plain"),
        ]);
        return outcomes.map(({status, value}) => status === "fulfilled" && value !== "");
    }"""
    (tmp_path / "site").mkdir()
    with (
        labelling(heap("photos", 3), backbone) as client,
        folder_site(tmp_path / "site") as other_site,
        browser.new_page() as page,
    ):
        address = str(client.base_url)
        page.goto(other_site)
        assert page.evaluate(attempts, address) == [False, False, False]
        assert client.summary()["classes"] == []
        page.goto(address)
        assert page.evaluate(attempts, address)[:2] == [True, True]
