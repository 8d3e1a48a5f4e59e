"""The wide benchmark has a row for all that users call, and ranks what it measures."""

import importlib
from pathlib import Path
from unittest.mock import MagicMock

import pytest
import typer
from helpers import ROOT, finished, picture, python, save
from serving_helpers import LIMITS

import resnetkit
from resnetkit.cli.commands import app
from resnetkit.labelling import server as labelling
from resnetkit.serving import server as serving
from resnetkit.serving.access import Access
from resnetkit.serving.uploads import UploadReceiver


@pytest.fixture
def wide(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("wide")


def routes_of(server, application):
    names = set()
    for route in application.routes:
        names.update(f"{server} {method} {route.path}" for method in route.methods)
    return names


def test_every_command_function_and_route_has_a_row(wide):
    expected = {f"resnet {name}" for name in typer.main.get_command(app).commands}
    expected |= {f"resnetkit.{name}" for name in resnetkit.__all__ if name.islower()}
    receiver = UploadReceiver(LIMITS)
    expected |= routes_of("serve", serving.build_app(MagicMock(), receiver, Access(None)))
    expected |= routes_of("label", labelling.build_app(MagicMock()))
    assert {row.name.partition(":")[0] for row in wide.ROWS} == expected
    assert len({row.name for row in wide.ROWS}) == len(wide.ROWS)


def test_every_rows_command_line_parses(wide):
    rows = importlib.import_module("wide_rows")
    inputs = MagicMock()
    inputs.__getitem__.side_effect = lambda name: inputs if name == "models" else 1
    lines = [row.line for row in wide.ROWS if hasattr(row, "line") and row.line != "info"]
    assert len(lines) > 30
    assert all(rows.keywords_of(line, inputs) for line in lines)


def test_rows_are_ranked_by_their_worse_size_and_tiny_floors_are_raised(wide):
    def timing(cpu, floor):
        return wide.Timing(wide.Seconds(9, cpu), wide.Seconds(8, floor))

    table = wide.ranked_table(
        {
            "quick": [timing(0.05, 0.001)],
            "slow to start": [timing(3, 1), timing(11, 10)],
            "slow to grow": [timing(1, 1), timing(40, 10)],
        }
    )
    assert [row[:2] for row in table] == [
        ["slow to grow", "4.0"],
        ["slow to start", "3.0"],
        ["quick", "0.5"],
    ]
    assert table[2][2:] == ["0.05 (0.00)", "9.00 (8.00)", "", ""]


def test_named_rows_run_at_both_sizes():
    for number in range(484):
        save(picture(number % 2, number), Path(f"photos/{number % 2}/{number}.jpg"))
    names = ["resnetkit.check", "resnet train: refusal"]
    script = ROOT / "benchmarks/wide.py"
    output, _ = finished(python(script, "photos", "no boxes", "--rows", *names))
    rows = [line.strip("| ").split(" | ") for line in output.strip().splitlines()[2:]]
    assert sorted(row[0] for row in rows) == sorted(names)
    assert all(len(row) == 6 for row in rows)
