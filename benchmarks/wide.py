"""Time every command, public function and route, and rank them by their distance from a floor.

Each row runs once on a small input and once on one that is ten times as large. Its floor is work
that it cannot do without, such as importing torch, decoding and the network, timed in the same run.
Windows does not give the CPU seconds of a process that has ended, so there read the clock's.
"""

import fnmatch
import sys
import tempfile
from dataclasses import dataclass

from common import parser_for, print_table
from wide_floors import Seconds
from wide_inputs import LARGE, SMALL, Inputs, Models
from wide_rows import ROWS, open_servers

# Nobody notices a shorter wait, so a lower floor counts as this.
NOTICEABLE_SECONDS = 0.1
HEADINGS = (
    "row",
    "times the floor",
    "small: CPU s (floor)",
    "clock s (floor)",
    "large: CPU s (floor)",
    "clock s (floor)",
)


@dataclass(frozen=True)
class Timing:
    """One row at one size."""

    seconds: Seconds
    floor: Seconds

    @property
    def distance(self):
        return self.seconds.cpu / max(self.floor.cpu, NOTICEABLE_SECONDS)

    def cells(self):
        return (
            f"{self.seconds.cpu:.2f} ({self.floor.cpu:.2f})",
            f"{self.seconds.clock:.2f} ({self.floor.clock:.2f})",
        )


def ranked_table(timings_by_row):
    """Return the table's rows. The first is that with the most times its floor, at either size."""
    distances = {}
    for name, timings in timings_by_row.items():
        distances[name] = max(timing.distance for timing in timings)
    table = []
    for name in sorted(distances, key=distances.get, reverse=True):
        cells = [name, f"{distances[name]:.1f}"]
        for timing in timings_by_row[name]:
            cells += timing.cells()
        table.append(cells + [""] * (len(HEADINGS) - len(cells)))
    return table


def matching_rows(patterns):
    """Return the rows whose names match any pattern, or exit if a pattern matches none."""
    names = [row.name for row in ROWS]
    chosen = set()
    for pattern in patterns:
        matches = fnmatch.filter(names, pattern)
        if not matches:
            sys.exit("\n".join([f"No row matches '{pattern}'. The rows are:", *names]))
        chosen.update(matches)
    return [row for row in ROWS if row.name in chosen]


def main():
    parser = parser_for(__doc__)
    parser.add_argument("photos", help="class folders, with 484 JPEG files in the largest four")
    parser.add_argument("boxes", help="a folder of 110 or more images with boxes, in any layout")
    parser.add_argument(
        "--rows", nargs="+", default=["*"], help="names or patterns, such as 'resnet info*'"
    )
    options = parser.parse_args()
    rows = matching_rows(options.rows)

    timings_by_row = {}
    with tempfile.TemporaryDirectory() as scratch, open_servers:
        sources = (options.photos, options.boxes, scratch)
        models = Models(Inputs(*sources, SMALL))
        small, large = Inputs(*sources, SMALL, models), Inputs(*sources, LARGE, models)
        for row in rows:
            sizes = [small, large] if row.has_sizes else [small]
            timings = [Timing(row.measure(inputs), row.floor(inputs)) for inputs in sizes]
            timings_by_row[row.name] = timings
            print(*ranked_table({row.name: timings})[0], file=sys.stderr, flush=True)
    print_table(HEADINGS, ranked_table(timings_by_row))


if __name__ == "__main__":
    main()
