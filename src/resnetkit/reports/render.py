"""Fills the templates."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2

from resnetkit.core.errors import counted
from resnetkit.core.problems import by_kind
from resnetkit.core.progress import duration
from resnetkit.core.version import VERSION
from resnetkit.data.transforms.embedding import thumbnail
from resnetkit.reports import plots
from resnetkit.reports.study_plots import Plot
from resnetkit.results import Evaluation, Findings, Match, Metric, ReportResult
from resnetkit.results.runs import Outcome, Plan, Run
from resnetkit.results.studies import StudyResult
from resnetkit.tasks import registry

MOST_PICTURED_MATCHES = 200


def _percent(share: float | None, digits: int = 1) -> str:
    return "\N{EN DASH}" if share is None else f"{share:.{digits}%}"


_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("resnetkit.reports"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters |= {
    "percent": _percent,
    "grouped": lambda number: f"{number:,.0f}",
    "counted": counted,
    "duration": duration,
}


@dataclass(frozen=True)
class RunRecord:
    name: str
    plan: Plan
    outcome: Outcome
    history: list[Metric]

    @classmethod
    def read(cls, run: Run) -> "RunRecord":
        return cls(str(run.folder), run.plan(), run.outcome(), run.metrics())

    @property
    def settings(self) -> dict[str, Any]:
        """Those that apply to the run's task."""
        return registry.recipe_of(self.plan).flat()


def evaluation_page(title: str, result: Evaluation, findings: Findings, run: RunRecord | None = None) -> bytes:
    task = registry.named(result.task)
    source, own_values = task.report(result, findings)
    return _render(
        _templates.from_string(source),
        title=title,
        task=task,
        result=result,
        findings=findings,
        run=run,
        curves=run and _curves([run]),
        absent=[score.label for score in result.per_class if not score.images],
        problems=by_kind(result.problems),
        plots=plots,
        **own_values,
    )


def run_page(name: str, plan: Plan, outcome: Outcome, history: list[Metric]) -> bytes:
    return evaluation_page(name, outcome.result, outcome.findings, RunRecord(name, plan, outcome, history))


def runs_page(runs: list[RunRecord], compared: ReportResult) -> bytes:
    """One run's own page, or a comparison."""
    return run_page(**vars(runs[0])) if len(runs) == 1 and not compared.verdict else comparison_page(runs, compared)


def comparison_page(runs: list[RunRecord], compared: ReportResult) -> bytes:
    results = compared.evaluations or [run.outcome.result for run in runs]
    recipes = [registry.stored_settings(registry.recipe_of(run.plan)) for run in runs]
    settings = {key: [recipe[key] for recipe in recipes] for key in recipes[0]}
    recalls = [{score.label: score.recall for score in result.per_class} for result in results]
    scored_on = {
        (run.plan.manifest.listing, result.split, tuple(run.plan.held_out) if result.split != "test" else ())
        for run in runs
        for result in [run.outcome.result]
    }
    return _render(
        "comparison.html",
        title=f"{len(runs)} runs compared" if len(runs) > 1 else runs[0].name,
        runs=runs,
        rows=[(run, one, registry.named(one.task).score_text(one)) for run, one in zip(runs, results, strict=True)],
        compared=compared,
        comparable=len(scored_on) == 1,
        curves=_curves(runs),
        settings={key: values for key, values in settings.items() if len(set(values)) > 1},
        recalls={
            name: [recall.get(name) for recall in recalls] for name in dict.fromkeys(n for r in recalls for n in r)
        },
    )


def study_page(
    result: StudyResult,
    question: str,
    source: str,
    published: Mapping[str, object],
    drawn: Sequence[Plot],
    footnotes: Sequence[str],
) -> bytes:
    shown = [(plot, plots.as_url(plot.svg)) for plot in drawn]
    return _render(
        "study.html", title=question, source=source, result=result, paper=published, plots=shown, footnotes=footnotes
    )


def search_page(image: Path, found: list[Match]) -> bytes:
    name, query = str(image), thumbnail(image)
    matches = [(match, thumbnail(Path(match.path))) for match in found[:MOST_PICTURED_MATCHES]]
    return _render("search.html", title=f"Images like {name}", query=query, matches=matches)


def _curves(runs: list[RunRecord]) -> str:
    histories = {run.name: run.history for run in runs}
    return plots.curves(histories, registry.named(runs[0].plan.manifest.task).error_title)


def _render(template: str | jinja2.Template, **values: Any) -> bytes:
    return _templates.get_template(template).render(version=VERSION, **values).encode(errors="backslashreplace")
