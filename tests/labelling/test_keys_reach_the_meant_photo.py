"""In a real browser: no key or click reaches a photo that the user did not mean."""

from pathlib import Path

import pytest
from labelling_helpers import (
    block_writes,
    heap,
    labelling,
    let_poll,
    outlined,
    press,
    rows,
    settled,
    shown,
    wait_for_pictures,
    wait_until,
)
from playwright.sync_api import expect


@pytest.fixture
def client(backbone):
    """Forty photos, with one labelled for each of the classes 0, 1 and 2 (keys 1, 2 and 3)."""
    with labelling(heap("photos", 40), backbone) as client:
        client.decide({"0-0.png": "0", "1-1.png": "1", "2-2.png": "2"})
        yield client


def new_rows():
    return dict(list(rows().items())[3:])


def wait_for_other_photos(page, names):
    """Lets the pause after a finished grid pass, and no more time than that."""
    expect(page.locator("figure.done")).to_have_count(len(names))
    page.clock.run_for(250)
    expect(page.locator("figure.done")).to_have_count(0)
    wait_for_pictures(page)


@pytest.mark.parametrize("timing", ["ahead of the refusal", "one by one"])
def test_keys_typed_for_a_photo_that_another_tab_labelled_and_the_next_two(tabs, client, timing):
    first, second = tabs(client.base_url), tabs(client.base_url)
    names = shown(second)
    press(first, "1")
    if timing == "ahead of the refusal":
        held = []
        second.route("**/decisions", lambda route: held.append(route), times=1)
        second.keyboard.type("233")
        wait_until(lambda: held, lambda: second.wait_for_timeout(10))
        held[0].continue_()
        settled(second)
    else:
        press(second, "2", "3", "3")
    press(second, "z", "a", "s")
    let_poll(second)
    assert new_rows() == {names[0]: "0"}
    expect(second.locator("#problem")).to_contain_text("was changed elsewhere")
    expect(second.locator("figure.done")).to_have_text(["✓ 0"])

    press(second, "Escape", "2", "3")  # now that it has seen the label, it may change it
    expect(second.locator("#problem")).to_be_hidden()
    press(first, "z")
    expect(first.locator("#problem")).to_contain_text("was changed elsewhere")
    assert new_rows() == {names[0]: "1", names[1]: "2"}


def test_the_outline_does_not_jump_over_a_photo_that_another_tab_has_just_labelled(tabs, client):
    page = tabs(client.base_url)
    names = shown(page)
    client.decide({Path(names[1]).name: "0"})
    let_poll(page)
    press(page, "2", "2", "3")
    assert new_rows() == {names[0]: "1", names[1]: "0"}
    assert outlined(page) == [names[1]]


def test_the_dialog_keeps_its_photo_while_another_tab_finishes_the_grid(tabs, client):
    first, second = tabs(client.base_url), tabs(client.base_url)
    names = shown(second)
    second.keyboard.press("n")
    second.keyboard.insert_text("new")
    press(first, "a")
    before = rows()
    let_poll(second)
    second.clock.run_for(1000)
    expect(second.locator("#about")).to_contain_text("finished elsewhere")
    press(second, "Enter")
    expect(second.locator("#problem")).to_contain_text(
        f"{Path(names[0]).name} was changed elsewhere"
    )
    assert (rows(), shown(second)) == (before, names)
    press(second, "Escape")
    assert not set(shown(second)) & set(names)


def test_keys_stop_when_another_tab_moves_the_classes_to_other_keys(tabs, client):
    page = tabs(client.base_url)
    client.ask("/classes", old="0", new="1", may_merge=True)
    let_poll(page)
    press(page, "2")
    expect(page.locator("#problem")).to_contain_text("keys may have changed")
    press(page, "Escape", "3", "1")  # what follows a key with no class was meant for the next photo
    expect(page.locator("#problem")).to_contain_text("No class has the key 3")
    assert new_rows() == {}


def test_a_second_press_does_not_decide_the_next_grid(tabs, client):
    page = tabs(client.base_url)
    names = shown(page)
    page.keyboard.press("a")
    page.keyboard.press("a")
    wait_for_other_photos(page, names)
    for key in "a123z":  # the typing goes on for longer than one hold
        page.clock.run_for(250)
        page.keyboard.press(key)
    settled(page)
    assert sorted(new_rows()) == sorted(names)
    press(page, "1")
    assert list(new_rows())[12:] == shown(page)[:1]


def test_no_key_reaches_a_photo_whose_picture_has_not_come(tabs, client):
    page, held = tabs(client.base_url), []
    page.route("**/photo?*", lambda route: held.append(route))
    page.get_by_role("button", name="In bulk").click()
    expect(page.locator("#grid")).to_have_attribute("data-kind", "bulk")
    page.clock.run_for(5000)
    page.keyboard.type("an")
    expect(page.locator("#problem")).to_contain_text("before the photo could be seen")
    page.unroute("**/photo?*")
    assert (new_rows(), page.locator("figure.saving, figure.done").count()) == ({}, 0)


def test_a_double_click_acts_once(tabs, client):
    for name in ("spare", "kept"):
        client.ask("/classes", old=None, new=name)
    page = tabs(client.base_url)
    names = shown(page)
    for button in (
        "#classes .choose[title='2']",
        "[data-action=skip]",
        "[aria-label='Remove spare']",
    ):
        page.dblclick(button)
        settled(page)
    assert new_rows() == {names[0]: "2"}
    assert client.summary()["skipped"] == 1
    assert outlined(page) == [names[2]]
    assert [entry["name"] for entry in client.summary()["classes"]] == ["0", "1", "2", "kept"]


def test_photos_out_of_view_are_not_decided(tabs, client):
    page = tabs(client.base_url)
    names = shown(page)
    press(page, "Space")
    wait_for_pictures(page)
    page.keyboard.type("11")  # the second comes before the next photo is enlarged
    settled(page)
    wait_for_pictures(page)
    press(page, "a")
    assert new_rows() == {names[0]: "0"}

    small = tabs(client.base_url, viewport={"width": 900, "height": 380})
    names = shown(small)
    press(small, "a")
    assert list(new_rows())[1:] == names[:4]
    expect(small.locator("figure[aria-selected=true]")).to_be_in_viewport()


@pytest.mark.parametrize("file", ["labels.csv", ".labels.csv.resnetkit/decisions.next"])
def test_a_disk_that_cannot_be_written(tabs, client, file):
    page = tabs(client.base_url)
    page.get_by_role("button", name="Labelled").click()
    settled(page)
    names, before = shown(page), rows()
    with block_writes(file):
        page.keyboard.type("s12")  # skipping a labelled photo writes both files
        settled(page)
    press(page, "1")
    let_poll(page)
    expect(page.locator("#problem")).to_contain_text("Cannot write")
    expect(page.locator("figure.done, figure.saving")).to_have_count(0)
    assert (rows(), client.summary()["skipped"], outlined(page)) == (before, 0, names[:1])
    page.get_by_role("button", name="Go on").click()
    press(page, "s")
    assert set(rows()) == set(names[1:])
