"""`--layout`, `--label-column` and the like reach the readers, and a run remembers them."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import (
    TINY,
    Crash,
    as_json,
    class_folders,
    picture,
    read,
    refusal,
    save,
    stop_at,
    weights,
)

import resnetkit

SHORT = {**TINY, "steps": 4, "batch_size": 8, "set": {"mirror": "none", "checkpoint_steps": 2}}
FEW_REGIONS = {"channels": 16, "size": 32, "proposals": 4, "regions": 4, "region_size": 4}
SHORT_DETECTOR = {
    "model": "cifar-resnet8",
    "steps": 4,
    "batch_size": 2,
    "set": FEW_REGIONS | {"checkpoint_steps": 2},
}
BOX_COLUMNS = ["label", "image", "x", "y", "w", "h"]
CLASSES = {"a": 10, "b": 10}
FEW = {"a": 3, "b": 2}


def write_table(path, header, cells, first_seed=100):
    """Write a table with a row for each of `cells`, and a new image for its `{image}`."""
    lines = [header] if header else []
    for number, text in enumerate(cells):
        save(picture(number % 2, first_seed + number), Path(path).parent / f"{number}.png")
        lines.append(text.format(image=f"{number}.png"))
    Path(path).write_text("\n".join(lines))
    return path


def box_table():
    """Write boxes in an order of columns that only --box-columns can explain."""
    return write_table("boxes/boxes.csv", "", ["a,{image},4,5,20,18", "b,{image},9,3,22,20"] * 5)


def scenes(name, counts, first_seed=100, table_label=None):
    """Write folders that are classes only with `--layout folders`, since annotations lie beside.

    With a `table_label`, a table gives that to three of the images, and is read with no flag.
    """
    class_folders(Path(name, "images"), counts, first_seed=first_seed)
    Path(name, "annotations").mkdir()
    Path(name, "annotations/notes.txt").write_text("Taken in May.")
    if table_label:
        rows = [f"images/a/{first_seed + number}.png,{table_label}" for number in range(3)]
        Path(name, "labels.csv").write_text("\n".join(["image,label", *rows]))
    return name


def assert_read_as(classes, data, flags, **keywords):
    """Check that the flags and the keywords give these classes, which the data alone does not."""
    assert as_json("check", data, *flags)["classes"] == classes
    assert resnetkit.check(data, **keywords).classes == classes
    try:
        unaided = resnetkit.check(data).classes
    except resnetkit.ResnetkitError:
        unaided = None
    assert unaided != classes


def test_flags_and_keywords_give_the_same_options():
    assert_read_as(["a", "b"], scenes("scenes", FEW), ["--layout", "folders"], layout="folders")

    ticks = write_table("ticks/t.csv", "image,A,B,C", ["{image},1,0,1", "{image},1,1,0"] * 3)
    assert_read_as(["A", "B"], ticks, ["--label-column", "A, B"], label_column=["A", "B"])

    joined = write_table("joined/t.csv", "image,label", ["{image},a+b", "{image},a"] * 3)
    assert_read_as(["a", "b"], joined, ["--label-separator", "+"], label_separator="+")

    flags = ["--box-columns", ",".join(BOX_COLUMNS)]
    assert_read_as(["a", "b"], box_table(), flags, box_columns=BOX_COLUMNS)


@pytest.mark.parametrize("columns", ["", "a,,b", 3, ["a", 3]])
def test_columns_that_are_not_names_are_refused(columns):
    with pytest.raises(resnetkit.ResnetkitError, match="--label-column takes names"):
        resnetkit.check("data", label_column=columns)


def test_a_run_resumes_as_it_read():
    data = box_table()
    options = {**SHORT_DETECTOR, "layout": "box-table", "box_columns": ",".join(BOX_COLUMNS)}
    with pytest.raises(Crash):
        resnetkit.train(data, **options, out="run", progress=stop_at("network", 3))
    resnetkit.train(data, out="run", resume=True)
    assert weights("run") == weights(resnetkit.train(data, **options).run)
    manifest = json.loads(Path("run/run.json").read_text())
    assert (manifest["layout"], manifest["box_columns"]) == ("box-table", BOX_COLUMNS)


def test_a_runs_own_data_is_read_as_before_even_if_it_has_moved():
    data = scenes("data", CLASSES, first_seed=0, table_label="a")
    assert len(read(data)["all"]) == 3
    trained = resnetkit.train(data, **SHORT, layout="folders")
    shutil.move(data, "moved")
    scored = resnetkit.eval(trained.run, "moved")
    assert (scored.split, scored.confusion) == ("val", trained.confusion)


def test_other_data_gets_the_runs_layout_only_if_it_needs_it():
    run = resnetkit.train(scenes("data", CLASSES, first_seed=0), **SHORT, layout="folders").run

    ordinary = resnetkit.eval(run, write_table("ordinary/t.csv", "image,label", ["{image},a"] * 3))
    assert ordinary.images == 3
    assert not any("--layout" in note for note in ordinary.notes)
    assert resnetkit.eval(run, scenes("both", FEW, table_label="a")).images == 3

    alike = resnetkit.eval(run, scenes("alike", FEW))
    assert alike.images == 5
    assert any(note.endswith("is read with the run's --layout folders.") for note in alike.notes)
    assert resnetkit.eval(run, scenes("wrong", FEW, table_label="x")).images == 5

    Path("neither").mkdir()
    assert "neither holds no images" in refusal("eval", run, "neither")
    for number, label in enumerate("abab"):
        save(picture(0, 200 + number), Path(f"third/{label}.{number}.png"))
    Path("third/notes.txt").write_text("Taken in May.")  # so that the names need the flag
    assert resnetkit.eval(run, "third", layout="file-names").images == 4


def test_other_data_gets_the_runs_label_column_if_it_has_one():
    cells = ["{image},x,a", "{image},y,b"] * 10
    data = write_table("data/t.csv", "image,label,species", cells, first_seed=0)
    run = resnetkit.train(data, **SHORT, label_column="species").run
    cells = ["{image},a,a"] * 3 + ["{image},,a"] * 2
    both = write_table("both/t.csv", "image,label,species", cells)
    assert resnetkit.eval(run, both).images == 5
    assert resnetkit.report(run, data=both).evaluations[0].images == 5
    ordinary = write_table("ordinary/t.csv", "image,label", ["{image},a"] * 3)
    assert resnetkit.eval(run, ordinary).images == 3
