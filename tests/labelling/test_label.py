"""The labelling server through its routes, and its table through `train`'s reader."""

import io
import os
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
import uvicorn
from helpers import FIXTURES, TINY, as_json, on_cpu, picture, read, refusal, resnet, save
from hypothesis import given
from hypothesis import strategies as st
from labelling_helpers import MISFILED, NO_MARK, heap, labelling, rows, wait_for_features
from PIL import Image
from system_helpers import IS_WINDOWS, file_system_takes, needs_links, shell_words

import resnetkit
from resnetkit.core.errors import ResnetkitError
from resnetkit.core.progress import Reporter
from resnetkit.labelling import photos as listing
from resnetkit.labelling.features import FeatureFile, FrozenNetwork
from resnetkit.labelling.table import LabelsCsv, new_class_name
from resnetkit.tasks.features import FeatureExtractor
from resnetkit.workflows.models import load_classifier

PORT = ("--port", 0, "--backend", "torch")


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def class_counts(client):
    return [(entry["name"], entry["photos"]) for entry in client.summary()["classes"]]


def test_from_no_labels_to_a_table_that_trains(backbone):
    before, kinds = contents(heap("photos", 90)), []
    with labelling("photos", backbone, "out/labels.csv") as client:
        for _ in range(3):
            grid = client.grid()
            kinds.append((grid["kind"], {len(card["suggestions"]) for card in grid["cards"]}))
            status = "checked" if grid["kind"] == "check" else None
            client.decide(
                {card["name"]: f"colour {card['name'][0]}" for card in grid["cards"]}, status
            )
        assert kinds == [("explore", {0}), ("teach", {2}), ("check", {0})]
        assert client.summary()["estimate"]["right"] == 12
        assert client.summary()["estimate"]["photos"] == 12
        bulk = client.grid(view="bulk", only="colour 1")["cards"]
        assert {(card["name"][0], *card["suggestions"]) for card in bulk} == {("1", "colour 1")}
        assert len(set(client.grid(view="labelled")["listed"])) == 36
    assert contents("photos") == before
    assert resnetkit.check("out/labels.csv").problems == []
    assert read("out/labels.csv")["all"] == {
        name: f"colour {Path(name).name[0]}" for name in rows("out/labels.csv")
    }
    run = resnetkit.train("out/labels.csv", **TINY, steps=2, batch_size=8)
    assert resnetkit.load(run.run).classes == ["colour 0", "colour 1", "colour 2"]


@pytest.mark.parametrize("out", ["labels.csv", "photos/labels.csv", "photos/deep/labels.csv"])
def test_awkward_names_reach_train_unchanged(backbone, out):
    files = [
        "=1+1.png",
        " space.png",
        "a,'b';c.png" if IS_WINDOWS else 'a,"b";c.png',
        "é 猫 #%20&+.png" if IS_WINDOWS else "é 猫 #?%20&+.png",
        "deep/-x.png",
        "&lt;img src=x&gt;.png" if IS_WINDOWS else "<img src=x>.png",
        "@.png",
    ]
    classes = ["=SUM(A1)", "+ve", 'a, "b"', "猫", "../up", "<b>", "label"]
    for number, name in enumerate(files):
        save(picture(0, number), Path("photos", name))
    unfit = list(filter(file_system_takes, ["line\nbreak.png", "back\\slash.png", "\udcff.png"]))
    for name in unfit:
        save(picture(1, 0), Path("photos", name))
    with labelling("photos", backbone, out) as client:
        assert all(client.get("/photo", params={"name": name}).status_code == 200 for name in files)
        assert client.decide(dict(zip(files, classes, strict=True)))["photos"] == len(files)
        notes = [note for note in client.notes if "a table cannot hold its name" in note]
        assert bool(notes) == bool(unfit)
        if len(unfit) > 1:
            assert f"{len(unfit) - 1} more" in notes[0]
    assert not any(cell.startswith(tuple("=+-@")) for row in rows(out).items() for cell in row)
    read_back = {
        Path(out).parent.joinpath(name).resolve(): label for name, label in read(out)["all"].items()
    }
    assert read_back == {
        Path("photos", name).resolve(): label for name, label in zip(files, classes, strict=True)
    }
    with labelling("photos", backbone, out) as client:
        assert [mark["label"] for mark in client.ask("/summary", names=files)["marks"]] == classes


def test_a_class_name_is_refused_or_reads_back(tmp_path_factory):
    accepted, refused = set(), set()

    @given(st.lists(st.text("aA1.0 ,;|'\"=-#N/[]{}:\t\ne\u0301", max_size=5), max_size=5))
    def add_classes(texts):
        names = ["plain"]
        for text in texts:
            try:
                names.append(new_class_name(text, names))
                accepted.add(text)
            except ResnetkitError:
                refused.add(text)
        folder = tmp_path_factory.mktemp("names")
        labels = {f"{number}.png": name for number, name in enumerate(names)}
        for name in labels:
            (folder / name).touch()
        LabelsCsv(folder / "labels.csv", folder).write(labels)
        assert read(folder / "labels.csv", "classify")["all"] == labels

    add_classes()
    assert len(accepted) > len(refused) > 0


@pytest.mark.parametrize(
    "text", ["", " ", "CAT", "#N/A", "'=x", '{"a": 1}', "x" * 101, "_left_out", "a\0"]
)
def test_class_names_that_are_refused(text):
    with pytest.raises(ResnetkitError):
        new_class_name(text, ["cat"])


def test_conflicts_renames_and_a_restart(backbone):
    heap("photos", 6)
    with labelling("photos", backbone) as client:
        client.decide({"0-0.png": "red", "1-1.png": "green"})
        client.decide({"2-2.png": None}, "skipped")
        stale = [
            {"name": name, "was": NO_MARK, "now": {"label": "green"}}
            for name in ("0-3.png", "0-0.png")
        ]
        assert client.post("/decisions", json={"changes": stale}).status_code == 409
        repeated = {"name": "0-0.png", "was": NO_MARK, "now": {"label": "red"}}
        client.ask("/decisions", changes=[repeated])
        assert client.post("/classes", json={"old": "red", "new": "Green"}).status_code == 409
        assert client.post("/classes", json={"old": "red", "new": None}).status_code == 409
        for old, new in [("green", "lime"), (None, "unused"), (None, "gone"), ("gone", None)]:
            client.ask("/classes", old=old, new=new)
        assert client.post("/decisions", json={"changes": stale[:1]}).status_code == 409
        assert client.post("/grid", json={"table": "/another.csv"}).status_code == 410
        assert "Another `resnet label`" in refusal(
            "label", "photos", "--out", "labels.csv", "--model", backbone, *PORT
        )
    assert rows() == {"photos/0-0.png": "red", "photos/1-1.png": "lime"}
    with labelling("photos", backbone) as client:
        assert class_counts(client) == [("red", 1), ("lime", 1), ("unused", 0)]
        assert [card["name"] for card in client.grid(view="skipped")["cards"]] == ["2-2.png"]
        assert {card["name"] for card in client.grid()["cards"]} <= {
            "0-3.png",
            "1-4.png",
            "2-5.png",
        }


def test_a_spreadsheets_changes_and_other_folders_rows_are_kept(backbone):
    heap("photos", 6)
    with labelling("photos", backbone) as client:
        client.decide({"0-0.png": "red"})
        edited = (
            "Label;Image\r\ncafé;photos\\0-0.png\r\nblue;elsewhere/9.png\r\n;photos/1-1.png\r\n"
        )
        Path("labels.csv").write_bytes(edited.encode("cp1252"))
        assert client.decide({"1-1.png": "blue"})["labelled"] == 2
        assert rows() == {
            "photos\\0-0.png": "café",
            "elsewhere/9.png": "blue",
            "photos/1-1.png": "blue",
        }
        mine = "image,label,note\nphotos/0-0.png,red,blurred\n"
        Path("labels.csv").write_text(mine)
        change = {"name": "2-2.png", "was": NO_MARK, "now": {"label": "red"}}
        assert (
            "just the columns"
            in client.post("/decisions", json={"changes": [change]}).json()["detail"]
        )
        assert Path("labels.csv").read_text() == mine


def test_a_decision_that_cannot_be_written_is_not_made(backbone, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    with labelling(heap("photos", 6), backbone) as client:
        client.decide({"0-0.png": "red"})
        monkeypatch.setattr(os, "fsync", full)
        change = {"name": "1-1.png", "was": NO_MARK, "now": {"label": "red"}}
        assert (
            "No space left"
            in client.post("/decisions", json={"changes": [change]}).json()["detail"]
        )
        assert (client.summary()["labelled"], rows()) == (1, {"photos/0-0.png": "red"})


@pytest.mark.parametrize(
    ("table", "reason"),
    [
        ("price,day\n3,Monday\n", "just the columns"),
        ("image,label,split\nphotos/0-0.png,a,val\n", "and has 'image', 'label', 'split'"),
        ("image,label\nphotos/0-0.png,a\nphotos/0-0.png,b\n", "line 3"),
        ("image,label\n0-0.png,a\n", "none of its paths"),
    ],
)
def test_another_kind_of_table_is_left_alone(table, reason):
    Path("labels.csv").write_text(table)
    assert reason in refusal("label", heap("photos", 1), "--out", "labels.csv", *PORT)
    assert Path("labels.csv").read_text() == table
    assert sorted(map(str, Path().iterdir())) == ["labels.csv", "photos"]


def test_what_the_command_prints_when_it_stops(backbone, monkeypatch):
    def interrupted(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(uvicorn.Server, "run", interrupted)
    command = ("label", heap("photos", 2), "--out", "labels.csv", "--model", backbone, *PORT)
    assert resnet(*command).stdout == "Nothing was labelled.\n"
    assert not Path("labels.csv").exists()
    Path("labels.csv").write_text("image,label\nphotos/0-0.png,a\nphotos/1-1.png,\n")
    result = as_json(*command)
    assert (result["out"], result["labelled"]) == ("labels.csv", 1)


def test_bad_arguments(monkeypatch):
    heap("photos", 3)
    Path("empty").mkdir()
    assert "not a folder" in refusal("label", "nowhere", "--out", "labels.csv", *PORT)
    assert "no photos" in refusal("label", "empty", "--out", "labels.csv", *PORT)
    assert "must name a .csv" in refusal("label", "photos", "--out", "photos/0-0.png", *PORT)
    assert "--port must be" in refusal("label", "photos", "--out", "labels.csv", "--port", 70000)
    detector = FIXTURES / "detector-1.safetensors"
    assert "needs a classifier" in refusal(
        "label", "photos", "--out", "labels.csv", "--model", detector, *PORT
    )
    monkeypatch.setattr(listing, "MAX_PHOTOS", 2)
    assert "over 2 photos" in refusal("label", "photos", "--out", "labels.csv", *PORT)


@needs_links
def test_no_link_leads_the_server_out_of_the_photos(backbone):
    heap("photos", 3)
    secret = save(picture(0, 0), Path("private/secret.png").absolute())
    Path("photos/link.png").symlink_to(secret)
    Path("photos/linked").symlink_to(secret.parent)
    Path("photos/inside.png").symlink_to("0-0.png")
    Path("photos/dangling.png").symlink_to("gone.png")
    with labelling("photos", backbone) as client:
        assert (client.summary()["photos"], client.summary()["unreadable"]) == (4, 0)
        assert client.get("/photo?name=inside.png").status_code == 200
        Path("photos/1-1.png").unlink()
        Path("photos/1-1.png").symlink_to(secret)
        for name in ("link.png", "linked/secret.png", "1-1.png"):
            assert client.get("/photo", params={"name": name}).status_code == 404


def test_only_the_photos_are_served_and_only_to_the_page(backbone):
    heap("photos", 3)
    Path("photos/notes.txt").write_text("private")
    Path("photos/broken.png").write_text("?")
    secret = save(picture(0, 0), Path("private/secret.png").absolute())
    exif = Image.Exif()
    exif[0x0112] = 6
    save(picture(0, 0, (1000, 500)), Path("photos/turned.tif"), exif=exif)
    with labelling("photos", backbone) as client:
        assert (client.summary()["photos"], client.summary()["unreadable"]) == (4, 1)
        assert "broken.png" not in [card["name"] for card in client.grid()["cards"]]
        assert Image.open(io.BytesIO(client.get("/photo?name=turned.tif").content)).size == (
            240,
            480,
        )
        outside = ["../private/secret.png", str(secret), "notes.txt", "\0"]
        assert {client.get("/photo", params={"name": name}).status_code for name in outside} == {
            404
        }
        assert {
            client.get(path).status_code
            for path in ("/..%2Fserver.py", "/server.py", "/openapi.json")
        } == {404}
        change = {"name": "../private/secret.png", "was": NO_MARK, "now": {"status": "skipped"}}
        assert client.post("/decisions", json={"changes": [change]}).status_code == 409

        added = {"old": None, "new": "planted"}
        port = client.base_url.port
        for headers in [
            {"Host": f"other.test:{port}"},
            {"Host": "127.0.0.1.other.test"},
            {"Origin": "http://other.test"},
            {"Origin": "http://127.0.0.1:1"},
            {"Origin": "null"},
            {"Sec-Fetch-Site": "same-site"},
            {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "iframe"},
        ]:
            responses = [client.get(path, headers=headers) for path in ("/", "/photo?name=0-0.png")]
            responses.append(client.post("/classes", json=added, headers=headers))
            assert {response.status_code for response in responses} == {403}
        assert (
            client.post("/classes", json=added, headers={"Content-Type": "text/plain"}).status_code
            == 415
        )
        assert client.post("/classes", json={"old": None, "new": "x" * 10**6}).status_code == 413
        assert client.post("/grid", json={"view": "nothing"}).status_code == 422
        assert client.summary()["classes"] == []
        link = {
            "Host": "localhost:1234",
            "Sec-Fetch-Site": "cross-site",
            "Sec-Fetch-Dest": "document",
        }
        assert client.get("/", headers=link).status_code == 200


def test_labelling_before_the_features_and_each_photo_through_the_network_once(
    backbone, monkeypatch
):
    go = threading.Event()
    seen = []
    features = FeatureExtractor.features

    def features_once_released(extractor, pixels):
        go.wait(60)
        seen.extend(pixels)
        return features(extractor, pixels)

    monkeypatch.setattr(FeatureExtractor, "features", features_once_released)
    with labelling(heap("photos", 30), backbone, wait=False) as client:
        try:
            for _ in range(2):
                summary = client.decide(
                    {card["name"]: card["name"][0] for card in client.grid()["cards"]}
                )
            assert summary["ready"] == 0
            assert summary["labelled"] == 24
            assert client.grid(view="bulk")["cards"] == []
            assert len(client.grid(view="labelled")["cards"]) == 24
        finally:
            go.set()
        wait_for_features()
        assert all(card["suggestions"][0] == card["name"][0] for card in client.grid()["cards"])
    (cache,) = Path(".labels.csv.resnetkit").glob("features-*")
    cache.write_bytes(cache.read_bytes()[:-5])  # as a kill leaves it
    save(picture(0, 1), Path("photos/new.png"))
    for expected in (32, 32):
        with labelling("photos", backbone) as client:
            assert (client.summary()["ready"], len(seen)) == (31, expected)
    save(picture(0, 2, (50, 50)), Path("photos/new.png"))
    with labelling("photos", backbone):
        assert len(seen) == 33


def test_suggestions_come_although_the_features_cannot_be_kept(backbone):
    with labelling(heap("photos", 9), backbone) as client:
        client.decide({"0-0.png": "0", "1-1.png": "1", "2-2.png": "2"})
    (cache,) = Path(".labels.csv.resnetkit").glob("features-*")
    cache.unlink()
    cache.mkdir()
    with labelling("photos", backbone) as client:
        cards = client.grid()["cards"]
        assert len(cards) == 6
        assert all(card["suggestions"][0] == card["name"][0] for card in cards)
        assert any("computes the features again" in note for note in client.notes)


def test_format_1(backbone):
    state = shutil.copytree(FIXTURES / "labelling-1", Path(".labels.csv.resnetkit"))
    shutil.move(state / "labels.csv", ".")
    ((positions, records),) = FeatureFile(state, "0" * 16, 2, 1).read([b"", b"k" * 16])
    assert positions == [1]
    assert records["trained_on"].tolist() == [True]
    assert records["features"].tolist() == [[0.5, 2]]
    with labelling(heap("photos", 3), backbone) as client:
        assert class_counts(client) == [("red", 1), ("unused", 0)]
        marks = client.ask("/summary", names=["0-0.png", "1-1.png"])["marks"]
        assert marks == [
            {"label": "red", "status": "reviewed"},
            {"label": None, "status": "skipped"},
        ]


def test_format_2(backbone):
    state = shutil.copytree(FIXTURES / "labelling-2", Path(".labels.csv.resnetkit"))
    shutil.move(state / "labels.csv", ".")
    with labelling(heap("photos", 4), backbone) as client:
        marks = client.ask("/summary", names=["0-0.png", "1-1.png", "2-2.png", "0-3.png"])["marks"]
        expected = [("red", "reviewed"), (None, "skipped"), (None, "skipped"), ("red", "checked")]
        assert [(mark["label"], mark["status"]) for mark in marks] == expected
    (state / "decisions.json").write_text('{"format": 3}')
    assert "labelling format 3" in refusal(
        "label", "photos", "--out", "labels.csv", "--model", backbone, *PORT
    )


@pytest.mark.parametrize("copied", [False, True])
def test_a_run_opens_on_its_label_errors_and_the_table_corrects_its_data(doubting, copied):
    data, run = doubting
    data = shutil.copytree(data, Path("copy").absolute()) if copied else data
    with labelling(data, run.run) as client:
        grid = client.grid()
        assert [(card["name"], card["label"], *card["suggestions"]) for card in grid["cards"]] == [
            (error.path, error.path[0], MISFILED[error.path]) for error in run.label_errors
        ]
        assert client.summary()["estimate"] is None  # the model has seen every photo
        assert client.summary()["train_on"] == f"{data} {Path('labels.csv').absolute()}"
        client.decide({"b/x.png": "a", "a/y.png": "a"}, "reviewed")
        client.ask("/classes", old="c", new="blue")
    with labelling(data, Path(run.run, "model.safetensors")) as client:
        assert [(card["name"], card["label"]) for card in client.grid()["cards"]] == [
            ("c/z.png", "blue")
        ]
        assert class_counts(client) == [("a", 41), ("b", 39), ("blue", 40)]
    expected = {
        name: "blue" if label == "c" else label for name, label in read(data)["all"].items()
    }
    assert read([data, "labels.csv"])["all"] == expected | {"b/x.png": "a"}


def test_the_line_that_trains_reads_the_runs_data_as_the_run_did():
    photos = heap("photos", 30)
    lines = [f"{path.name},other,{'abc'[int(path.name[0])]}" for path in Path(photos).iterdir()]
    Path("kinds.csv").write_text("\n".join(["image,label,my kind", *lines]))
    options = {"layout": "table", "label_column": "my kind"}
    run = resnetkit.train("kinds.csv", **TINY, **options, steps=2, batch_size=8)
    with labelling(photos, run.run) as client:
        client.decide({"0-0.png": "new"})
        arguments = client.summary()["train_on"]
    column = '"my kind"' if IS_WINDOWS else "'my kind'"
    assert arguments.endswith(f"labels.csv --layout table --label-column {column}")
    checked = as_json("check", *shell_words(arguments))
    assert (checked["images"], sorted(checked["classes"])) == (30, ["a", "b", "c", "new"])


def test_train_leaves_out_a_skipped_photo_of_a_run(doubting):
    data, run = doubting
    with labelling(data, run.run) as client:
        client.decide({"b/x.png": None}, "skipped")
    expected = {name: label for name, label in read(data)["all"].items() if name != "b/x.png"}
    assert read([data, "labels.csv"])["all"] == expected
    assert read([data, "labels.csv"], "multilabel")["all"].keys() == expected.keys()
    assert "only leaves images out" in refusal("check", "labels.csv")
    again = resnetkit.train([data, "labels.csv"], model=run.run, steps=1, set={"validation": 0})
    assert resnetkit.load(again.run).classes == ["a", "b", "c"]
    with labelling(data, again.run) as client:
        assert (client.summary()["labelled"], client.summary()["skipped"]) == (119, 1)


def test_merging_a_runs_classes_and_undoing_it(doubting):
    data, run = doubting
    with labelling(data, run.run) as client:
        client.decide({"b/x.png": "a"})
        before = rows(), client.summary(), client.grid()
        answer = client.ask("/classes", old="a", new="c", may_merge=True)
        assert answer["summary"]["classes"] == [
            {"name": "b", "photos": 39},
            {"name": "c", "photos": 81},
        ]
        assert set(read([data, "labels.csv"])["all"].values()) == {"b", "c"}
        client.ask("/undo-merge", merge=answer["merge"])
        assert (rows(), client.summary(), client.grid()) == before

        merge = client.ask("/classes", old="a", new="c", may_merge=True)["merge"]
        client.decide({"a/0.png": "b"})
        assert {
            client.post("/undo-merge", json={"merge": name}).status_code
            for name in (merge, "unknown")
        } == {409}


def test_a_skipped_photo_that_still_has_a_label_is_shown_as_labelled(doubting):
    """In format 1, skipping a photo of a run left no trace in the table."""
    Path(".labels.csv.resnetkit").mkdir()
    Path(".labels.csv.resnetkit/decisions.json").write_text(
        '{"statuses": {"b/x.png": "skipped"}, "format": 1}'
    )
    with labelling(doubting[0], doubting[1].run) as client:
        assert (client.summary()["skipped"], client.summary()["label_errors"]) == (0, 3)


def test_a_run_of_the_table_itself_and_of_folders_before_it(doubting, trained):
    data = shutil.copytree(doubting[0], Path("data").absolute())
    Path("labels.csv").write_text("image,label\ndata/b/x.png,a\ndata/c/0.png,b\n")
    run = resnetkit.train([data, "labels.csv"], model=trained.run, steps=1, set={"validation": 0})
    with labelling(data, run.run) as client:
        shown = {card["name"]: card["label"] for card in client.grid()["cards"]}
        assert shown == {"c/0.png": "b", "a/y.png": "a", "c/z.png": "c"}
        assert client.decide({"c/0.png": None}, "skipped")["classes"][2] == {
            "name": "c",
            "photos": 39,
        }


def test_a_table_in_the_runs_folder_can_be_gone_on_with_and_trained_on(doubting):
    data = shutil.copytree(doubting[0], Path("data").absolute())
    with labelling(data, doubting[1].run, data / "labels.csv") as client:
        client.ask("/classes", old="c", new="C")
        client.ask("/classes", old="b", new="sea_green")
        assert (
            "already a class"
            in client.post("/classes", json={"old": None, "new": "Sea green"}).text
        )
    with labelling(data, doubting[1].run, data / "labels.csv") as client:
        assert (client.summary()["labelled"], client.summary()["label_errors"]) == (120, 3)
    assert resnetkit.check([data, data / "labels.csv"]).classes == ["a", "C", "sea_green"]


def test_a_long_suggestion_does_not_hide_the_label_under_review(doubting, tabs):
    with labelling(doubting[0], doubting[1].run) as client:
        client.ask(
            "/classes", old="a", new="a name that is far too long for its place under the photo"
        )
        page = tabs(client.base_url)
        label = page.locator("figure[title='b/x.png'] .other .text")
        assert label.evaluate("one => [one.textContent, one.clientWidth > 0]") == ["b", True]


def test_a_run_that_found_the_table_in_its_folder(trained):
    names = sorted(file.name for file in heap("photos", 12).iterdir())
    Path("photos/labels.csv").write_text(
        "image,label\n" + "".join(f"{name},{name[0]}\n" for name in names[1:])
    )
    run = resnetkit.train("photos", model=trained.run, steps=1)
    with labelling("photos", run.run, "photos/labels.csv") as client:
        assert (client.summary()["labelled"], "among these photos" in client.notes[0]) == (11, True)


def test_a_model_suggests_its_own_classes_for_new_photos(doubting):
    _, run = doubting
    files = sorted(heap("photos", 30).iterdir())
    state = torch.get_rng_state()
    with labelling("photos", run.run) as client:
        assert any("are not shown" in note for note in client.notes)
        client.ask("/classes", old="b", new="green")
        grid = client.grid()
        assert (grid["kind"], len(grid["cards"])) == ("teach", 12)
        assert all(
            card["suggestions"][0] == ["a", "green", "c"][int(card["name"][0])]
            for card in grid["cards"]
        )
    assert torch.get_rng_state().equal(state)
    (batch,) = FrozenNetwork(load_classifier(run.run, Reporter()), on_cpu()).run(files)
    answers = resnetkit.load(run.run, precision="fp32", backend="torch").predict(files)
    assert batch.scores.max(1) == pytest.approx(
        np.array([answer.score for answer in answers]), abs=1e-4
    )
