"""WebDataset's tar shards."""

import json
import tempfile
from pathlib import Path

import pytest
from container_helpers import contents, opened, png, problems, write_tar
from helpers import as_json, read, refusal
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

pytestmark = pytest.mark.usefixtures("scratch")
NAMES = ("cat", "dog", "sea otter")
LABEL_MEMBERS = {
    "class number": lambda label: {"cls": str(label)},
    "number and name": lambda label: {"cls": f"{label}\n", "txt": NAMES[label]},
    "text": lambda label: {"txt": NAMES[label] + "\r\n"},
    "json": lambda label: {"json": json.dumps({"Label": NAMES[label], "width": 40})},
    "json with a name": lambda label: {
        "json": json.dumps({"label": label, "class_name": NAMES[label]})
    },
}


def shard(path, labels, form=LABEL_MEMBERS["class number"]):
    files = {}
    for row, label in enumerate(labels):
        files |= {f"{row:03}.png": png(0, row)} | {
            f"{row:03}.{suffix}": text for suffix, text in form(label).items()
        }
    return write_tar(path, files)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=40)
@given(
    st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=4), min_size=1, max_size=3),
    st.sampled_from(sorted(LABEL_MEMBERS)),
    st.sampled_from(
        ["{split}-{shard:06}.tar", "{split}/{shard}.tar", "data/pets_{split}_{shard}.tar.gz"]
    ),
    st.sampled_from(["{}", "./images/{}", "photo.{}"]),
    st.randoms(),
)
def test_each_image_keeps_its_label_and_split(shards, form, pattern, key, random):
    root, expected = Path(tempfile.mkdtemp(dir=".")), {}
    for number, labels in enumerate(shards):
        split, files = ("train", "validation")[number % 2], []
        for row, label in enumerate(labels):  # the same keys in every shard
            image = png(label, 10 * number + row)
            files += [
                (f"{key.format(row)}.{suffix}", text)
                for suffix, text in LABEL_MEMBERS[form](label).items()
            ]
            files.append((f"{key.format(row)}.PNG", image))
            shown = str(label) if form == "class number" else NAMES[label]
            expected.setdefault(split[:3] if number % 2 else split, []).append((image, shown))
        random.shuffle(files)
        write_tar(
            root / pattern.format(split=split, shard=number),
            files,
            "w:gz" if pattern.endswith("gz") else "w",
        )
    assert contents(root) == {split: sorted(images) for split, images in expected.items()}


def test_plain_shards_are_read_in_place(scratch):
    dataset, notes = opened(shard("train-0.tar", [1, 0]))
    assert dataset.splits["train"].image(0).size == (40, 32)
    assert notes[0].startswith("Layout: WebDataset")
    assert scratch() == []


def test_class_names_come_from_a_file_and_never_from_captions():
    shard("data/train/0.tar", [2, 0, 2, 1], lambda label: {"cls": str(label), "txt": "a photo"})
    assert opened("data")[0].classes == ("0", "1", "2")
    Path("data/classnames.txt").write_text("\n".join(NAMES))
    assert read("data") == {
        "train": {"001.png": "cat", "003.png": "dog", "000.png": NAMES[2], "002.png": NAMES[2]}
    }
    assert opened("data/train")[0].classes == NAMES
    Path("data/classnames.txt").write_text("cat\ndog")
    assert "has the label 2" in refusal("check", "data")


def test_lists_of_labels():
    shard(
        "data/0.tar",
        [["cat", "dog"], [], ["dog"]],
        lambda labels: {"json": json.dumps({"labels": labels})},
    )
    assert read("data") == {"all": {"000.png": ["cat", "dog"], "001.png": [], "002.png": ["dog"]}}


def test_what_is_left_out_is_named():
    write_tar(
        "data/train-0-of-2.tar",
        {
            "a.png": png(0),
            "a.mask.png": png(3),
            "a.cls": "0",
            "b.png": png(1),
            "b.cls": "1",
            "c.png": png(2),
        },
    )
    shard("data/test-0.tar", [-1, -1])
    shard("data/extra-0.tar", [0])
    assert contents("data") == {"train": sorted([(png(0), "0"), (png(1), "1")])}
    assert problems("data") == {
        ("missing", "train-*"),
        ("ignored", "extra-0.tar"),
        ("ignored", "train-0-of-2.tar"),
        ("unlabelled", "c.png"),
        ("unlabelled", "test"),
    }


def test_an_unreadable_image_is_left_out():
    write_tar(
        "a.tar",
        {
            "a.png": png(0),
            "a.cls": "0",
            "b.png": png(1),
            "b.cls": "1",
            "c.jpg": "text",
            "c.cls": "1",
        },
    )
    found = as_json("check", "a.tar")
    assert (found["images"], found["problems"][0]["kind"], found["problems"][0]["path"]) == (
        2,
        "unreadable",
        "c.jpg",
    )


@pytest.mark.parametrize(
    ("form", "said"),
    [
        (lambda row: {"txt": f"a photo of thing number {row} on a table"}, "captions"),
        (lambda row: {"json": json.dumps({"label": row + 0.5})}, "quantity"),
        (lambda row: {"json": json.dumps({"objects": [{"bbox": [0, 0, 5, 5]}]})}, "with boxes"),
        (lambda row: {"txt": "0 0.5 0.5 0.2 0.2"}, "with boxes"),
        (lambda row: {"json": '{"url": "x"}'}, "has a label"),
        (lambda row: {"json": "[" * 100_000}, "JSON beside 000.png is damaged"),
    ],
)
def test_shards_without_classes_are_refused(form, said):
    shard("data/0.tar", range(4), form)
    assert said in refusal("check", "data")


def test_a_shard_that_is_cut_short_is_refused():
    shard("data/0.tar", [0, 1])
    Path("data/1.tar").write_bytes(Path("data/0.tar").read_bytes()[:3000])
    assert "1.tar is damaged" in refusal("check", "data")


def test_each_sample_may_state_its_split():
    def with_splits(*splits):
        return lambda label: {"json": json.dumps({"label": NAMES[label], "split": splits[label]})}

    assert read(shard(Path("a/0.tar"), [0, 1, 2], with_splits("train", "train", "test"))) == {
        "train": {"000.png": "cat", "001.png": "dog"},
        "test": {"002.png": "sea otter"},
    }
    assert "'split' does not decide" in str(
        opened(shard(Path("b/0.tar"), [0, 1], with_splits("train", "x")))[0].problems
    )
