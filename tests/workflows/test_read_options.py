"""`--layout`, `--label-column` and `--box-columns` reach the readers, and a run remembers them.

A stand-in takes the readers' place. Its DATA has a folder of classes for each way to read it, named
after the stated layout or label column, or `plain`. Any other way is refused.
"""

import json
import shutil
from pathlib import Path

import pytest
from helpers import TINY, Crash, as_json, class_folders, refusal, stop_at, weights

import resnetkit
from resnetkit.config.reading import ReadOptions
from resnetkit.workflows import reading

SHORT = {**TINY, "steps": 4, "batch_size": 8, "set": {"mirror": "none", "checkpoint_steps": 2}}
CLASSES = {"a": 10, "b": 10}


@pytest.fixture(autouse=True)
def options_read(monkeypatch):
    """The options of each reading so far."""
    options_read, open_dataset = [], reading.open_dataset

    def stand_in(data, reporter, wanted, options):
        options_read.append(options)
        way = options.layout or ",".join(options.label_columns) or "plain"
        folder = Path(data[0] if isinstance(data, list) else data, way)
        if not folder.is_dir():
            reporter.note(f"Trying {way}.")
            raise resnetkit.ResnetkitError(f"It cannot be read as {way}.")
        return open_dataset(folder, reporter, wanted)

    monkeypatch.setattr(reading, "open_dataset", stand_in)
    return options_read


def write_data(name, first_seed, **counts_by_way):
    for way, counts in counts_by_way.items():
        class_folders(Path(name, way), counts, first_seed=first_seed)
    return name


def test_flags_and_keywords_give_the_same_options(options_read):
    data = write_data("data", 0, odd=CLASSES)
    flags = ["--layout", "odd", "--label-column", "A, B", "--box-columns", "x1,y1,x2,y2,label"]
    as_json("check", data, *flags, "--label-separator", ";")
    columns = ("x1", "y1", "x2", "y2", "label")
    resnetkit.check(
        data, layout="odd", label_column=["A", "B"], box_columns=columns, label_separator=";"
    )
    assert options_read == [ReadOptions("odd", ("A", "B"), columns, ";")] * 2


@pytest.mark.parametrize("columns", ["", "a,,b", 3, ["a", 3]])
def test_columns_that_are_not_names_are_refused(columns):
    with pytest.raises(resnetkit.ResnetkitError, match="--label-column takes names"):
        resnetkit.check("data", label_column=columns)


def test_a_run_resumes_as_it_read():
    data = write_data("data", 0, odd=CLASSES)
    options = {**SHORT, "layout": "odd", "box_columns": "x1,y1"}
    with pytest.raises(Crash):
        resnetkit.train(data, **options, out="run", progress=stop_at("network", 3))
    resnetkit.train(data, out="run", resume=True)
    assert weights("run") == weights(resnetkit.train(data, **options).run)
    manifest = json.loads(Path("run/run.json").read_text())
    assert (manifest["layout"], manifest["box_columns"]) == ("odd", ["x1", "y1"])


def test_a_runs_own_data_is_read_as_before_even_if_it_has_moved():
    data = write_data("data", 0, odd=CLASSES, plain={"a": 3, "b": 3})
    trained = resnetkit.train(data, **SHORT, layout="odd")
    shutil.move(data, "moved")
    scored = resnetkit.eval(trained.run, "moved")
    assert (scored.split, scored.confusion) == ("val", trained.confusion)


def test_other_data_gets_the_runs_layout_only_if_it_needs_it():
    run = resnetkit.train(write_data("data", 0, odd=CLASSES), **SHORT, layout="odd").run

    ordinary = resnetkit.eval(run, write_data("ordinary", 100, plain={"a": 3}))
    assert ordinary.images == 3
    assert not any("odd" in note for note in ordinary.notes)
    assert resnetkit.eval(run, write_data("both", 100, plain={"a": 3}, odd={"a": 5})).images == 3

    alike = resnetkit.eval(run, write_data("alike", 100, odd={"a": 5}))
    assert alike.images == 5
    assert any(note.endswith("is read with the run's --layout odd.") for note in alike.notes)
    assert resnetkit.eval(run, write_data("wrong", 100, plain={"x": 3}, odd={"a": 5})).images == 5

    assert "cannot be read as plain" in refusal("eval", run, "neither")
    assert resnetkit.eval(run, write_data("third", 100, rare={"a": 4}), layout="rare").images == 4


def test_other_data_gets_the_runs_label_column_if_it_has_one():
    data = write_data("data", 0, species=CLASSES)
    run = resnetkit.train(data, **SHORT, label_column="species").run
    both = write_data("both", 100, plain={"a": 3}, species={"a": 5})
    assert resnetkit.eval(run, both).images == 5
    assert resnetkit.report(run, data=both).evaluations[0].images == 5
    assert resnetkit.eval(run, write_data("ordinary", 100, plain={"a": 3})).images == 3
