"""Scoring a model on a split. Training's closing figure and `eval` both come from here."""

from dataclasses import replace

from resnetkit.classification import metrics, pictures
from resnetkit.data.dataset import Split
from resnetkit.inference import passes
from resnetkit.inference.engine import Engine
from resnetkit.progress import Reporter
from resnetkit.results import Evaluation, Findings, Problem

PICTURED_MISTAKES = 18


def judge(engine: Engine, name: str, split: Split, reporter: Reporter) -> passes.Outputs:
    """The verdict on every image."""
    return passes.over(
        split,
        engine,
        lambda pixels, at: metrics.verdicts(engine.card, engine.logits(pixels), split.labels[at]),
        reporter,
        f"scoring {name}",
    )


def summarise(engine: Engine, name: str, judged: passes.Outputs) -> Evaluation:
    evaluation = metrics.evaluate(engine.card, name, judged.split, judged.values.numpy())
    return replace(evaluation, problems=as_problems(judged.unreadable))


def findings(engine: Engine, judged: passes.Outputs) -> Findings:
    rows = judged.values.numpy()
    worst = metrics.disputes(engine.card, judged.split, rows, PICTURED_MISTAKES)
    return Findings(metrics.coverage(engine.card, rows), pictures.illustrate(engine, judged.split, worst, maps=True))


def as_problems(unreadable: dict[str, str]) -> list[Problem]:
    return [Problem("unreadable", name, reason) for name, reason in sorted(unreadable.items())]
