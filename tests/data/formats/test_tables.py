"""Tables of labels, as people save them."""

import csv
import unicodedata
from pathlib import Path

import openpyxl
import pytest
from helpers import as_json, picture, read, refusal, save
from hypothesis import given
from hypothesis import strategies as st

from resnetkit import ResnetkitError

CLEAN = "image,label\nimg/0.png,007\nimg/1.png,NA\nimg/2.png,Café\n"
EXPECTED = {"all": {"img/0.png": "007", "img/1.png": "NA", "img/2.png": "Café"}}
SEVERAL = {"all": {"img/0.png": ["cat", "dog"], "img/1.png": ["cat"], "img/2.png": ["dog"]}}


@pytest.fixture(autouse=True)
def images(tmp_path):
    for index in range(3):
        save(picture(index, 0), tmp_path / f"data/img/{index}.png")


def table(text, name="labels.csv"):
    path = Path("data", name)
    path.write_bytes(text.encode())
    return path


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("\n", ",,\n,,\n\n"),
        CLEAN.replace("image,label", "File Name,CLASS"),
        CLEAN.replace("img/", ".\\img\\"),
        CLEAN.replace("é", "e\u0301"),
        "Photos of May, as sent\n\n" + CLEAN,
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN + CLEAN,
        CLEAN.removeprefix("image,label\n"),
        CLEAN.removeprefix("image,label\n").replace(",", ";") + "img/9.png;NA\n",
        "img/9.png,NA\n" + CLEAN.removeprefix("image,label\n"),
        CLEAN.replace("image,label", "Foto,Art"),
        "Fotos vom Mai,\n\nBild,Art\nimg/9.png,NA\n" + CLEAN.removeprefix("image,label\n"),
        CLEAN.replace("img/", "C:\\Users\\me\\img\\"),
        CLEAN.replace("img/", "/content/drive/photos/"),
        CLEAN.replace("img/", "00").replace(".png", ".jpg"),
        CLEAN.replace("img/", "").replace("png", "PNG"),
        CLEAN.replace("img/1.png", "IMG/1.PNG"),
        ",Unnamed: 0,scan,kind\n0,0,img/1.png,NA\n1,1,img/2.png,Café\n2,2,img/0.png,007",
        "id,scan,label\n0,img/1.png,NA\n1,img/2.png,Café\n2,img/0.png,007",
        "id,name\n0.png,007\n1.png,NA\n2.png,Café",
        CLEAN.replace("img/", ""),
        CLEAN.replace("img/", "").replace(".png", ""),
        '"label","id","path"\n"007",1,"img/0.png"\n"NA",2,"img/1.png"\n"Café",3,"img/2.png"',
    ],
)
def test_any_way_of_saving_gives_the_same_labels(text):
    assert read(table(text)) == read("data") == EXPECTED


def test_xlsx_is_read_as_it_is_shown():
    book = openpyxl.Workbook()
    for row in (
        ["Photos"],
        [],
        ["Image", "Label"],
        ["img/0.png", 7],
        ["img/1.png", "NA"],
        ["img/2.png", "Café"],
    ):
        book.active.append(row)
    book.active["B4"].number_format = "000"
    book.create_sheet("Notes").append(["none"])
    book.save("data/labels.xlsx")
    assert read("data/labels.xlsx") == EXPECTED


@pytest.mark.parametrize("task", ["classify", "multilabel"])
def test_a_label_merged_down_several_rows_applies_to_each(task):
    book = openpyxl.Workbook()
    for row in (
        ["Photo"],
        ["Image", "Label"],
        ["img/0.png", "cat"],
        ["img/1.png"],
        ["img/2.png", "dog"],
    ):
        book.active.append(row)
    book.active.merge_cells("A1:B1")
    book.active.merge_cells("B3:B4")
    book.save("data/labels.xlsx")
    clean = table("image,label\nimg/0.png,cat\nimg/1.png,cat\nimg/2.png,dog\n")
    assert read("data/labels.xlsx", task=task) == read(clean, task=task)


def test_a_separator_is_not_silently_ignored_for_class_folders(photos):
    assert "only to tables" in "".join(as_json("check", photos, "--label-separator", "+")["notes"])


def test_a_split_column():
    splits = read(
        table("image,label,Split\nimg/0.png,a,TRAIN\nimg/1.png,b,Validation\nimg/2.png,a,test\n")
    )
    assert splits == {
        "train": {"img/0.png": "a"},
        "val": {"img/1.png": "b"},
        "test": {"img/2.png": "a"},
    }


def test_three_ways_to_give_several_labels():
    assert (
        read(table("image,label\nimg/0.png,cat\nimg/1.png,cat\nimg/0.png,dog\nimg/2.png,dog\n"))
        == SEVERAL
    )
    assert read(table("image,cat,dog\nimg/0.png,1,TRUE\nimg/1.png,1,0\nimg/2.png,,1\n")) == SEVERAL
    joined = table("image,labels\nimg/0.png,dog | cat\nimg/1.png,cat\nimg/2.png,dog\n")
    assert read(joined, label_separator="|") == SEVERAL
    assert "--label-separator '|'" in refusal("check", joined)
    assert "--label-separator '|'" in refusal("check", joined, "--label-separator", ",")


@pytest.mark.parametrize("both", ["\"['cat', 'dog']\"", "['cat' 'dog']"])
def test_lists_as_pandas_and_numpy_write_them(both):
    assert read(table(f"image,labels\n0,{both}\n1,['cat']\n2,['dog']\n")) == SEVERAL


def test_the_task_settles_a_class_named_like_the_label_column():
    flags = table("image,zip,tag\n0,1,0\n1,1,1\n")
    assert read(flags, task="multilabel") == {
        "all": {"img/0.png": ["zip"], "img/1.png": ["tag", "zip"]}
    }
    assert read(flags, task="classify") == {"all": {"img/0.png": "0", "img/1.png": "1"}}
    assert (
        "not from 'zip'" in as_json("check", flags, "--task", "classify")["problems"][0]["detail"]
    )


def test_a_name_of_two_words_is_one_class():
    assert list(read(table("image,label\n0,lion\n1,sea lion\n"))["all"].values()) == [
        "lion",
        "sea lion",
    ]


def test_a_bare_name_with_two_files_is_refused():
    save(picture(0, 1), Path("data/other/0.jpg"))
    assert "could be 'img/0.png', 'other/0.jpg'" in refusal("check", table("id,label\n0,a\n1,b\n"))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("img/0.png,a,x\nimg/1.png,b,y\n", "no header row"),
        ("image,label,class\nimg/0.png,a,b\n", "more than one label column"),
        ("image,label\nimg/0.png,a,b\n", "line 2: there are more cells"),
        ('image,label\nimg/0.png,"a\nimg/1.png,b\n', "stray quote"),
        ("image,label,split\nimg/0.png,a,spare\n", "line 2: 'split' is 'spare'"),
        ("image,cat,dog\nimg/0.png,1,2\n", "'dog' is not a column of 0 and 1"),
        ("image,label\npics/8.png,a\npics/9.png,b\n", "relative to the table"),
        ('image,label\n0,dress\n1,"dress, red"\n', "--label-separator ','"),
        ("image,label\n0,dress\n1,dress red\n2,hat red\n3,hat\n", "--label-separator ' '"),
        ("image,zip,tag\n0,1,0\n1,1,1\n", "the 0/1 columns 'zip', 'tag'"),
    ],
)
def test_an_ambiguous_table_is_refused_with_its_cause(text, cause):
    assert cause in refusal("check", table(text))


@pytest.mark.parametrize("encoding", ["windows-1252", "utf-16"])
def test_another_encoding_is_read_and_named(encoding):
    Path("data/labels.csv").write_bytes(CLEAN.encode(encoding))
    assert read("data") == EXPECTED
    assert f"read as {encoding}" in "".join(as_json("check", "data")["notes"])


def test_missing_files_and_empty_labels_are_listed():
    problems = as_json("check", table(CLEAN.replace("NA", "") + "img/9.png,007\n"))["problems"]
    assert {("missing", "img/9.png"), ("unlabelled", "img/1.png")} <= {
        (p["kind"], p["path"]) for p in problems
    }


@pytest.mark.parametrize(("stored", "listed"), [("NFD", "NFC"), ("NFC", "NFD")])
def test_a_path_with_accents_is_found_among_plain_ones(stored, listed):
    stored, listed = (unicodedata.normalize(form, "été/café.png") for form in (stored, listed))
    save(picture(3, 0), Path("data", stored))
    assert list(read(table(f"{CLEAN}{listed},NA\n"))["all"].values()).count("NA") == 2


def test_labels_stay_text():
    @given(
        st.lists(st.text("07NAna.=,;\"'é<", min_size=1, max_size=6), min_size=3, max_size=3),
        st.sampled_from(",;\t"),
    )
    def round_trip(labels, separator):
        expected = dict(zip(EXPECTED["all"], labels, strict=True))
        with Path("data/labels.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file, delimiter=separator).writerows([("image", "label"), *expected.items()])
        assert read("data/labels.csv", task="classify") == {"all": expected}

    round_trip()


def test_damage_to_one_row_gives_an_error_or_leaves_the_other_rows_as_they_were():
    header, *rows = CLEAN.splitlines()
    outcomes = []

    @given(
        st.integers(0, 2),
        st.integers(0, 14),
        st.text('",;\n\r\0\t x', max_size=4),
        st.integers(0, 5),
    )
    def damaged(row, at, inserted, dropped):
        lines = [
            line[:at] + inserted + line[at + dropped :] if n == row else line
            for n, line in enumerate(rows)
        ]
        try:
            found = read(table("\n".join([header, *lines])), task="classify")["all"]
        except ResnetkitError:
            outcomes.append("refused")
        else:
            outcomes.append("read")
            whole = {
                name: label for name, label in EXPECTED["all"].items() if name != f"img/{row}.png"
            }
            assert whole.items() <= found.items()

    damaged()
    assert set(outcomes) == {"read", "refused"}


@pytest.mark.parametrize("name", ["labels.txt", "labels.csv"])
def test_excels_unicode_text(name):
    Path("data", name).write_bytes(CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"))
    assert read("data") == read(f"data/{name}") == EXPECTED
