"""`search`: the indexed images that are most like one."""

from pathlib import Path

from resnetkit.backends import choosing
from resnetkit.config.hardware import Hardware
from resnetkit.core import extras
from resnetkit.core.files import PathLike, unused, write_atomically
from resnetkit.core.progress import ProgressCallback, Reporter
from resnetkit.results import SearchResult
from resnetkit.retrieval.searching import best_matches
from resnetkit.retrieval.store import IndexFolder


def search(
    index: PathLike,
    image: PathLike,
    *,
    top: int = 10,
    report: PathLike | None = None,
    device: str | None = None,
    precision: str | None = None,
    threads: int | None = None,
    backend: str | None = None,
    progress: ProgressCallback | None = None,
) -> SearchResult:
    """Return the indexed images that are most like `image`, the best first."""
    extras.require("search", "resnet search")
    page = None if report is None else unused(report)
    reporter = Reporter(progress)
    started = choosing.start_runtime(
        Hardware.checked(device, precision, threads, backend), reporter
    )
    ranking = best_matches(IndexFolder(index), Path(image), top, started, reporter)
    if page:
        from resnetkit.reports import render  # Matplotlib is slow to import

        html = render.search_page(
            str(image), ranking.query.image(0), ranking.matches, ranking.folder, ranking.windowing
        )
        write_atomically(page, html)
    return SearchResult(
        matches=ranking.matches, report=str(page) if page else None, notes=reporter.notes
    )
