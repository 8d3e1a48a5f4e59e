"""In a real browser: what the views show, and the list of classes."""

import shutil
from pathlib import Path

from helpers import picture, save
from labelling_helpers import click, heap, labelling, let_poll, press, rows, settled, shown
from playwright.sync_api import expect

from resnetkit.labelling.features import Extraction


def key_of(name):
    return str(int(Path(name).name[0]) + 1)


def test_the_bulk_view_leads_to_what_remains_and_then_to_training(tabs, backbone):
    with labelling(heap("photos", 60), backbone) as client:
        page = tabs(client.base_url)
        click(page, "In bulk")
        expect(page.locator("#about")).to_contain_text(
            "Suggestions begin once two classes have photos"
        )
        client.decide(
            {
                card["name"]: card["name"][0]
                for card in sorted(client.grid()["cards"], key=lambda card: card["name"])
            }
        )
        let_poll(page)
        expect(page.locator("#estimate")).to_contain_text(
            "your answer for 10 more photos in Spot check"
        )
        while shown(page):
            press(page, "a")
        expect(page.locator("#about")).to_contain_text(
            "No suggestions are left to accept. Next up has 12 photos"
        )
        click(page, "Go to Next up")
        press(page, *map(key_of, shown(page)))
        expect(page.locator("#estimate")).to_contain_text("12 of your 12")
        for view in ("In bulk", "Spot check", "Next up"):
            click(page, view)
            expect(page.locator("#about")).to_contain_text("Every photo has been labelled")
            expect(page.locator("#about code")).to_have_text(
                f"resnet train {Path('labels.csv').absolute()}"
            )
    assert len(rows()) == 60


def test_each_labelled_photo_shows_once_while_labels_are_corrected(tabs, backbone):
    names = sorted(file.name for file in heap("photos", 60).iterdir())
    with labelling("photos", backbone) as client:
        client.decide({name: name[0] for name in names} | dict.fromkeys(names[-8:], "0"))
        page = tabs(client.base_url)
        click(page, "Labelled")
        pages = [shown(page)]
        press(page, *map(key_of, pages[0][:8]), "s")
        client.decide({names[0]: "1", names[30]: "2"})  # as another tab would
        page.dblclick("#later")
        settled(page)
        pages.append(shown(page))
        press(page, "1")
        click(page, "Next")
        assert sorted([*pages[0], *pages[1], *shown(page)]) == [f"photos/{name}" for name in names]
        expect(page.locator("#paging")).to_contain_text("49 to 60 of 60")
        expect(page.locator("#later")).to_be_disabled()
        press(page, "z")
        assert shown(page) == pages[1]
        click(page, "Previous")
        assert shown(page) == pages[0]
        expect(page.locator("figure").nth(8)).to_have_text("Skipped")

        click(page, "Spot check")  # none of these labels was given as a check
        expect(page.locator("#estimate")).to_contain_text("No estimate")
        expect(page.locator("figcaption").first).to_have_text("Which class?")


def test_skipping_a_photo_of_a_run_marks_it_as_left_out(tabs, doubting):
    data = shutil.copytree(doubting[0], Path("photos").absolute())
    with labelling(data, doubting[1].run) as client:
        page = tabs(client.base_url)
        names = shown(page)
        press(page, "Enter", "s")
        corrected = rows()[names[0]]
        assert rows() == {names[0]: corrected, names[1]: "_left_out"}
        page.locator("figure").first.click()
        press(page, "s")
        assert rows() == dict.fromkeys(names[:2], "_left_out")
        expect(page.locator("#progress")).to_contain_text("118 of 120 photos labelled")
        expect(page.locator("#estimate")).to_contain_text(
            "50 photos that the model was not trained on"
        )
        press(page, "z")
        assert rows() == {names[0]: corrected, names[1]: "_left_out"}
    shutil.rmtree(".labels.csv.resnetkit")
    with labelling(data, doubting[1].run) as client:
        assert [f"photos/{card['name']}" for card in client.grid(view="skipped")["cards"]] == [
            names[1]
        ]
        assert [entry["name"] for entry in client.summary()["classes"]] == ["a", "b", "c"]


def test_a_small_folder_and_adding_and_merging_classes(tabs, backbone):
    with labelling(heap("photos", 20), backbone) as client:
        page = tabs(client.base_url)
        names = shown(page)
        expect(page.locator("#estimate")).to_contain_text("needs 50 photos, and this folder has 20")
        page.click("#add input")
        page.keyboard.type("cat\nant s\n212")  # with no wait for the server
        settled(page)
        expect(page.locator("#add input")).to_have_value("")
        before = dict(zip(names, ["ant s", "cat", "ant s"], strict=False))
        assert rows() == before

        page.get_by_label("Rename cat").click()
        page.keyboard.insert_text("Ant_S")
        press(page, "Enter")
        assert rows() == dict.fromkeys(names[:3], "ant s")
        expect(page.locator("#classes .text")).to_have_text(["ant s"])
        expect(page.locator("figure.done")).to_have_text(["✓ ant s"] * 3)
        press(page, "z")
        assert rows() == before
        expect(page.locator("#classes .text")).to_have_text(["cat", "ant s"])
        press(page, "z", "1")
        assert rows() == before | {names[2]: "cat"}


def test_a_corrupt_file_is_named_and_left_out_before_the_features_reach_it(
    tabs, backbone, monkeypatch
):
    monkeypatch.setattr(Extraction, "run", lambda *arguments: None)
    heap("photos", 4)
    for name in ("<b>cut.jpg", "short.jpg"):
        file = save(picture(0, 0, (400, 300)), Path("photos", name))
        file.write_bytes(file.read_bytes()[:300])
    with labelling("photos", backbone) as client:
        for name in ("cat", "dog"):
            client.ask("/classes", old=None, new=name)
        page = tabs(client.base_url)
        expect(page.locator("#unreadable li")).to_contain_text(["<b>cut.jpg: ", "short.jpg: "])
        expect(page.locator("figure.done")).to_have_text(["Unreadable, left out"] * 2)
        page.locator("figure[title='short.jpg']").click()
        press(page, "1", "Control+a", "2")
        expect(page.locator("#progress")).to_have_text("4 of 4 photos labelled")
        expect(page.locator("#about")).to_contain_text("Every photo has been labelled")
    assert sorted(rows()) == [
        "photos/0-0.png",
        "photos/0-3.png",
        "photos/1-1.png",
        "photos/2-2.png",
    ]
