"""Fills the templates. Pages are shared, so paths go through the filter `short_path`, and notes `short_text`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps

from resnetkit.core.errors import UnreadableImage
from resnetkit.core.problems import by_kind
from resnetkit.core.short_paths import ShortPaths
from resnetkit.data.decode import decode
from resnetkit.data.pictures import SIDE, base64_jpeg
from resnetkit.reports import plots
from resnetkit.reports.study_plots import Plot
from resnetkit.reports.templating import PATTERN_SETTINGS, environment, fill
from resnetkit.results import Evaluation, Findings, Match, Metric, ReportResult, TrainResult
from resnetkit.results.runs import Run, StoredPlan, StoredResults
from resnetkit.results.studies import StudyResult
from resnetkit.tasks import registry

MOST_PICTURED_MATCHES = 200


@dataclass(frozen=True)
class RunRecord:
    name: str
    plan: StoredPlan
    outcome: StoredResults
    history: list[Metric]

    @classmethod
    def read(cls, run: Run) -> "RunRecord":
        return cls(str(run.folder), run.plan(), run.results(), run.metrics())

    @property
    def settings(self) -> dict[str, Any]:
        """Those that apply to the run's task."""
        return registry.recipe_of(self.plan).flat()

    @property
    def paths(self) -> list[str]:
        """The places on the user's machine that a page about the run may mention."""
        settings = [
            str(value) for key, value in self.plan.settings.items() if key not in PATTERN_SETTINGS
        ]
        return [self.name, *self.plan.manifest.all_data, *settings]


def evaluation_page(
    title: str, result: Evaluation, findings: Findings, run: RunRecord | None = None
) -> bytes:
    task = registry.named(result.task)
    source, own_values = task.report(result, findings)
    short = ShortPaths(
        [*_image_paths(result, findings), *result.ensemble, *(run.paths if run else [])]
    )
    return fill(
        environment.from_string(source),
        short=short,
        title=short.path(title),
        task=task,
        result=result,
        findings=findings,
        run=run,
        curves=run and _curves([run], short),
        absent=[score.label for score in result.per_class if not score.images],
        problems=by_kind(result.problems),
        has_leak="leak" in by_kind(result.problems) and not (run and run.plan.division.left_out),
        plots=plots,
        **own_values,
    )


def run_page(name: str, plan: StoredPlan, outcome: StoredResults, history: list[Metric]) -> bytes:
    return evaluation_page(
        name, outcome.result, outcome.findings, RunRecord(name, plan, outcome, history)
    )


def runs_page(runs: list[RunRecord], compared: ReportResult) -> bytes:
    """One run's own page, or a comparison."""
    return (
        run_page(**vars(runs[0]))
        if len(runs) == 1 and not compared.verdict
        else comparison_page(runs, compared)
    )


def comparison_page(runs: list[RunRecord], compared: ReportResult) -> bytes:
    results = compared.evaluations or [run.outcome.result for run in runs]
    recipes = [registry.stored_settings(registry.recipe_of(run.plan)) for run in runs]
    settings = {key: [recipe[key] for recipe in recipes] for key in recipes[0]}
    recalls = [{score.label: score.recall for score in result.per_class} for result in results]
    scored_on = {
        (
            run.plan.manifest.listing,
            result.split,
            tuple(run.plan.held_out) if result.split != "test" else (),
        )
        for run in runs
        for result in [run.outcome.result]
    }
    short = ShortPaths(path for run in runs for path in run.paths)
    return fill(
        "comparison.html",
        short=short,
        title=f"{len(runs)} runs compared" if len(runs) > 1 else short.path(runs[0].name),
        runs=runs,
        rows=[(run, one, _score_text(one)) for run, one in zip(runs, results, strict=True)],
        compared=compared,
        comparable=len(scored_on) == 1,
        curves=_curves(runs, short),
        settings={key: values for key, values in settings.items() if len(set(values)) > 1},
        recalls={
            name: [recall.get(name) for recall in recalls]
            for name in dict.fromkeys(n for r in recalls for n in r)
        },
    )


def study_page(
    result: StudyResult,
    question: str,
    opening: Sequence[str],
    source: str,
    published: Mapping[str, object],
    drawn: Sequence[Plot],
    footnotes: Sequence[str],
) -> bytes:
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
    query_name: str, query: Image.Image, matches: Sequence[Match], folder: Path
) -> bytes:
    """The matches are named by their places in the indexed `folder`."""
    pictured = []
    for match in matches[:MOST_PICTURED_MATCHES]:
        path = Path(match.path)
        pictured.append((path.relative_to(folder).as_posix(), match.score, _thumbnail(path)))
    return fill(
        "search.html",
        title=f"Images like {ShortPaths().path(query_name)}",
        query=base64_jpeg(ImageOps.contain(query, (SIDE, SIDE))),
        matches=pictured,
        total=len(matches),
    )


def _score_text(result: Evaluation) -> str:
    return registry.named(result.task).score_text(result) if result.images else "no score"


def _image_paths(result: Evaluation, findings: Findings) -> list[str]:
    """The images that a page may name. A table can list them by absolute paths."""
    pictured = [*findings.mistakes, *findings.misses, *findings.false_alarms]
    paths = [item.doubt.path for item in pictured] + [problem.path for problem in result.problems]
    if isinstance(result, TrainResult):
        paths += [mistake.path for mistake in result.label_errors or ()]
    return paths


def _curves(runs: list[RunRecord], short: ShortPaths) -> dict[str, str]:
    histories = {short.path(run.name): run.history for run in runs}
    error_title = registry.named(runs[0].plan.manifest.task).error_title
    return {
        "loss": plots.loss_curves(histories),
        "error": plots.error_curves(histories, error_title),
    }


def _thumbnail(path: Path) -> str | None:
    try:
        return base64_jpeg(ImageOps.pad(decode(path, SIDE), (SIDE, SIDE), color="white"))
    except UnreadableImage:
        return None
