"""From a study's finished runs to its result, its plots and its page."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from resnetkit.core.files import write_atomically, write_json
from resnetkit.core.progress import Reporter
from resnetkit.core.short_paths import ShortPaths
from resnetkit.data.dataset import Dataset
from resnetkit.reports import render, study_plots
from resnetkit.results.runs import Run
from resnetkit.results.studies import NetworkResult, StudyResult
from resnetkit.runtime import Runtime
from resnetkit.studies import claims, measuring, plain_words, published
from resnetkit.studies.departures import ONE_SEED, from_the_paper
from resnetkit.studies.experiments import EXPERIMENTS


def conclude(
    name: str,
    groups: list[list[Run]],
    dataset: Dataset,
    out: Path,
    runtime: Runtime,
    reporter: Reporter,
) -> StudyResult:
    measured: list[NetworkResult] = []
    for group in groups:
        reporter.advance("measuring", len(measured), len(groups))
        measured.append(measuring.measure(name, group, dataset, runtime, reporter))
    everything = [run for group in groups for run in group]
    shortened, departures = from_the_paper(everything, dataset, min(map(len, groups)))
    if others := [
        run.folder for run in everything if run.plan().manifest.listing != dataset.fingerprint()
    ]:
        example = ShortPaths().path(str(others[0]))
        departures.append(
            f"{len(others)} of the runs were trained on other data than this, {example} for one."
        )
    tested = list(EXPERIMENTS[name].claims(measured))
    plans = [run.plan() for run in everything]
    if (
        len(
            {
                (plan.manifest.listing, plan.settings["steps"], plan.settings["batch_size"])
                for plan in plans
            }
        )
        > 1
    ):
        tested = [replace(claim, verdict="unclear") for claim in tested]
        departures.append(
            "The runs differ in data, steps or batch size, so no claim is judged, and each error is its own run's."
        )
    # Only CIFAR-10 has a test split with labels, and one protocol in both papers.
    comparable = set(departures) <= {ONE_SEED} and all(entry.split == "test" for entry in measured)
    gaps = claims.gaps_to_the_paper(measured) if comparable else ()
    result = StudyResult(
        out=str(out),
        study=name,
        data=dataset.path.resolve().name,
        report=str(out / f"{name}.html"),
        shortened=shortened,
        conclusion=claims.conclusion(tested, [*gaps, *departures]),
        claims=tested,
        results=measured,
        notes=reporter.notes,
    )
    write(result)
    return result


def write(result: StudyResult, footnotes: Sequence[str] = ()) -> None:
    experiment, out, drawn = (
        EXPERIMENTS[result.study],
        Path(result.out),
        study_plots.of_study(result),
    )
    quoted = published.SHOWN[result.study]
    opening = plain_words.opening(result)
    page = render.study_page(
        result, experiment.question, opening, experiment.source, quoted, drawn, footnotes
    )
    write_json(out / f"{result.study}.json", result)
    for plot in drawn:
        write_atomically(out / f"{plot.name}.svg", plot.svg)
    write_atomically(Path(result.report), page)
