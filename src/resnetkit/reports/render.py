"""The pages of evaluations, runs, comparisons, studies and searches.

Each function gathers what its template in `templates/` needs, and returns the page's bytes.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from PIL import Image, ImageOps

from resnetkit.config.card import Windowing
from resnetkit.core.errors import UnreadableImage, counted
from resnetkit.core.problems import by_kind
from resnetkit.core.short_paths import ShortPaths
from resnetkit.data.decode import decode
from resnetkit.data.pictures import SIDE, base64_jpeg
from resnetkit.reports import plots
from resnetkit.reports.study_plots import Plot
from resnetkit.reports.templating import PATTERN_SETTINGS, environment, fill
from resnetkit.results import Evaluation, Findings, Match, Metric, ReportResult, TrainResult
from resnetkit.results.evaluation import testing_in_words
from resnetkit.results.runs import Run, StoredPlan, StoredResults
from resnetkit.results.studies import StudyResult
from resnetkit.tasks import registry

MOST_PICTURED_MATCHES = 200
SPLITS_IN_WORDS = {
    "train": "training images",
    "val": "validation images",
    "test": "test images",
    "all": "images",
    "folds": "images",
}


@dataclass(frozen=True)
class RunRecord:
    """What the pages use of a finished run."""

    name: str
    plan: StoredPlan
    outcome: StoredResults
    history: list[Metric]

    @classmethod
    def read(cls, run: Run) -> Self:
        return cls(str(run.folder), run.plan(), run.results(), run.metrics())

    @property
    def settings(self) -> dict[str, Any]:
        """The settings that apply to the run's task."""
        return registry.recipe_of(self.plan).flat()

    @property
    def paths(self) -> list[str]:
        """The places on the user's machine that a page about the run may mention."""
        settings = self.plan.settings
        values = [str(settings[key]) for key in settings if key not in PATTERN_SETTINGS]
        return [self.name, *self.plan.manifest.all_data, *values]

    @property
    def scored_images(self) -> Hashable:
        """A key that is equal for runs that were scored on the same images."""
        split = self.outcome.result.split
        held_out = () if split == "test" else tuple(self.plan.held_out)
        return self.plan.manifest.listing, split, held_out


# One evaluation or run


def evaluation_page(
    title: str, result: Evaluation, findings: Findings, run: RunRecord | None = None
) -> bytes:
    """Return the page of an evaluation, with the training of its `run` if it ends one.

    The task supplies the template, which extends evaluation.html.
    """
    task = registry.named(result.task)
    template, task_values = task.report(result, findings)
    run_paths = run.paths if run else []
    short = ShortPaths([*_image_paths(result, findings), *result.ensemble, *run_paths])
    problems = by_kind(result.problems)
    leaks_were_left_out = bool(run and run.plan.division.left_out)
    return fill(
        environment.from_string(template),
        short=short,
        title=short.path(title),
        task=task,
        result=result,
        findings=findings,
        scored=_what_was_scored(result, short),
        split_names=SPLITS_IN_WORDS,
        run=run,
        curves=_curves([run], short) if run else None,
        absent=[score.label for score in result.per_class if not score.images],
        problems=problems,
        has_leak="leak" in problems and not leaks_were_left_out,
        plots=plots,
        **task_values,
    )


def run_page(name: str, plan: StoredPlan, outcome: StoredResults, history: list[Metric]) -> bytes:
    """Return the page of a run that has just finished."""
    run = RunRecord(name, plan, outcome, history)
    return evaluation_page(name, outcome.result, outcome.findings, run)


def _what_was_scored(result: Evaluation, short: ShortPaths) -> str:
    """Return a phrase such as "120 validation images in 30 groups, each also mirrored"."""
    images = counted(result.images, SPLITS_IN_WORDS[result.split].removesuffix("s"))
    parts = [f"{images} in {counted(result.groups, 'group')}" if result.groups else images]
    if result.folds:
        parts.append(f"each scored out of {result.folds} folds")
    elif result.cross_fitted:
        parts.append("cross-fitted")
    parts += testing_in_words(result)
    if result.ensemble:
        parts.append(f"in an ensemble with {', '.join(map(short.path, result.ensemble))}")
    return ", ".join(parts)


def _image_paths(result: Evaluation, findings: Findings) -> list[str]:
    """Return the images that a page may name. A table can list them by absolute paths."""
    pictured = [*findings.mistakes, *findings.misses, *findings.false_alarms]
    paths = [mistake.doubt.path for mistake in pictured]
    paths += [problem.path for problem in result.problems]
    if isinstance(result, TrainResult) and result.label_errors:
        paths += [mistake.path for mistake in result.label_errors]
    return paths


def _curves(runs: list[RunRecord], short: ShortPaths) -> dict[str, str]:
    """Return the charts of the runs' training, by what each shows."""
    histories = {short.path(run.name): run.history for run in runs}
    error_title = registry.named(runs[0].plan.manifest.task).error_title
    return {
        "loss": plots.loss_curves(histories),
        "error": plots.error_curves(histories, error_title),
    }


# Several runs


def runs_page(runs: list[RunRecord], compared: ReportResult) -> bytes:
    """Return the page of `resnet report`: one run's own, or a comparison."""
    if len(runs) == 1 and not compared.verdict:
        [run] = runs
        return evaluation_page(run.name, run.outcome.result, run.outcome.findings, run)
    results = compared.evaluations or [run.outcome.result for run in runs]
    paths = []
    for run in runs:
        paths += run.paths
    short = ShortPaths(paths)
    return fill(
        "comparison.html",
        short=short,
        title=f"{len(runs)} runs compared" if len(runs) > 1 else short.path(runs[0].name),
        runs=runs,
        rows=list(zip(runs, results, map(_score_text, results), strict=True)),
        compared=compared,
        comparable=len({run.scored_images for run in runs}) == 1,
        curves=_curves(runs, short),
        settings=_settings_that_differ(runs),
        recalls=_side_by_side([_recalls(result) for result in results]),
    )


def _score_text(result: Evaluation) -> str:
    return registry.named(result.task).score_text(result) if result.images else "no score"


def _recalls(result: Evaluation) -> dict[str, float | None]:
    return {score.label: score.recall for score in result.per_class}


def _settings_that_differ(runs: list[RunRecord]) -> dict[str, list[Any]]:
    settings = _side_by_side([run.settings for run in runs])
    return {key: values for key, values in settings.items() if len(set(values)) > 1}


def _side_by_side(columns: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """Return a row for each key of any of the columns, with None where a column lacks it."""
    rows = {}
    for column in columns:
        for key in column:
            rows[key] = [other.get(key) for other in columns]
    return rows


# Studies and searches


def study_page(
    result: StudyResult,
    question: str,
    opening: Sequence[str],
    source: str,
    published: Mapping[str, object],
    drawn: Sequence[Plot],
    footnotes: Sequence[str],
) -> bytes:
    """Return a study's page.

    `opening` has its first paragraphs. `source` names the part of the paper that it repeats, and
    `published` has the paper's own tables, by caption.
    """
    return fill(
        "study.html",
        title=question,
        opening=opening,
        source=source,
        result=result,
        paper=published,
        plots=drawn,
        footnotes=footnotes,
    )


def search_page(
    query_name: str,
    query: Image.Image,
    matches: Sequence[Match],
    folder: Path,
    windowing: Windowing,
) -> bytes:
    """Return the page of a search. The matches are named by their paths in the indexed `folder`."""
    pictured = []
    for match in matches[:MOST_PICTURED_MATCHES]:
        path = Path(match.path)
        name = path.relative_to(folder).as_posix()
        pictured.append((name, match.score, _thumbnail(path, windowing)))
    return fill(
        "search.html",
        title=f"Images like {ShortPaths().path(query_name)}",
        query=base64_jpeg(ImageOps.contain(query, (SIDE, SIDE))),
        matches=pictured,
        total=len(matches),
    )


def _thumbnail(path: Path, windowing: Windowing) -> str | None:
    """Return the image on a white square, in base64, or None if it cannot be read."""
    try:
        picture = decode(path, SIDE, windowing)
        return base64_jpeg(ImageOps.pad(picture, (SIDE, SIDE), color="white"))
    except UnreadableImage:
        return None
