"""Opening a labelling session, and serving its page until it is stopped."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import uvicorn

from resnetkit.core.files import PathLike
from resnetkit.core.progress import Reporter
from resnetkit.labelling import app, earlier_run
from resnetkit.labelling.decisions import Decisions, locked_folder
from resnetkit.labelling.extraction import Extraction
from resnetkit.labelling.network import FrozenNetwork
from resnetkit.labelling.photos import Photos
from resnetkit.labelling.session import Session
from resnetkit.labelling.table import Table
from resnetkit.results import LabelResult
from resnetkit.runtime import Runtime
from resnetkit.tasks import continuing
from resnetkit.web.server import listen
from resnetkit.workflows.models import load_classifier_for_features

HOST = "127.0.0.1"


@contextlib.contextmanager
def open_session(
    folder: Path, out: Path, model: PathLike, runtime: Runtime, reporter: Reporter
) -> Iterator[Session]:
    photos = Photos(folder, reporter)
    table = Table(out, photos.root)
    table.read(reporter)  # to refuse it before the weights are downloaded
    loaded = load_classifier_for_features(model, reporter)
    network = FrozenNetwork(loaded, runtime)
    run = earlier_run.read(model, network.classes, photos, table.path, reporter)
    with locked_folder(table.path) as state:
        decisions = Decisions(table, state, run.labels, network.classes, reporter)
        extraction = Extraction(photos, network, state, continuing.learnt_by(model, loaded.card))
        with extraction.in_background(set(decisions.rows), reporter):
            yield Session(decisions, extraction, run)


def run(
    folder: Path, out: Path, model: PathLike, port: int, runtime: Runtime, reporter: Reporter
) -> LabelResult:
    with (
        listen(HOST, port, "--port") as listener,
        open_session(folder, out, model, runtime, reporter) as session,
    ):
        config = uvicorn.Config(app.build(session), log_config=None, log_level="error", ws="none")
        with contextlib.suppress(KeyboardInterrupt):  # Uvicorn raises its signal again
            reporter.note(
                f"Ctrl-C stops, and loses nothing. Label at http://{HOST}:{listener.getsockname()[1]}"
            )
            uvicorn.Server(config).run([listener])
    return LabelResult(
        out=str(out), labelled=len(session.decisions.table_labels), notes=reporter.notes
    )
