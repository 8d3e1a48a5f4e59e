"""Results as lines of JSON or of text."""

import functools
import re
from collections.abc import Iterator
from dataclasses import replace

from resnetkit import results
from resnetkit.core.errors import counted, listing
from resnetkit.core.files import to_json
from resnetkit.core.problems import by_kind
from resnetkit.core.progress import duration
from resnetkit.results.studies import StudyResult
from resnetkit.studies import plain_words
from resnetkit.tasks import registry

PROBLEMS_OF_A_KIND = 20


def printable(text: str) -> str:
    """A file or class name must not be able to send the terminal commands."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], text)


def as_json(result: results.Result) -> Iterator[str]:
    return map(
        to_json, result.predictions if isinstance(result, results.PredictResult) else [result]
    )


@functools.singledispatch
def as_text(result: results.Result) -> Iterator[str]:
    assert isinstance(result, results.Written)
    yield f"Wrote {result.out}"


@as_text.register
def _evaluation(result: results.Evaluation) -> Iterator[str]:
    source = (
        f", each scored out of {result.folds} folds"
        if result.folds
        else f" of the split '{result.split}'"
    )
    scored = counted(result.images, "image") + source
    scored += f", in {counted(result.groups, 'group')}" if result.groups else ""
    scored += ", cross-fitted" * (result.cross_fitted and not result.folds)
    scored += ", each also mirrored" * result.mirrored
    scored += f", by {result.protocol} testing" * (
        result.protocol not in ("center", "single-scale")
    )
    scored += ", with box refinement" * result.refined
    scored += f", with an ensemble of {len(result.ensemble) + 1}" * bool(result.ensemble)
    task = registry.named(result.task)
    if result.split == "train":
        yield "There is no score on unseen images, so nothing says how well the model will do."
        if result.images:
            yield f"It has {task.score_text(result)} on {scored}, which it was trained on."
    else:
        yield from task.summary(result, scored)
    if result.report:
        yield f"Report: {result.report}"


@as_text.register
def _training(result: results.TrainResult) -> Iterator[str]:
    rate = f"{result.images_per_second:,.{0 if result.images_per_second >= 10 else 1}f} images a second"
    yield f"Trained {result.architecture} in {duration(result.seconds)}, at {rate}."
    if result.stages:
        scores = ", ".join(f"{stage} {score:.1%}" for stage, score in result.stages.items())
        yield f"Validation by stage: {scores}. Kept: {result.stage}."
    if result.label_errors and result.estimated_label_errors:
        wrong = counted(result.estimated_label_errors, "training image")
        yield f"Likely label errors: about {wrong}. The report lists them."
    yield from _evaluation(result)
    yield f"Model: {result.run}"


@as_text.register
def _demo(result: results.DemoResult) -> Iterator[str]:
    yield "Some unseen images, with their true labels in brackets:"
    yield from (
        f"  {line}"
        for line in predictions(
            results.PredictResult(task=result.task, predictions=result.predictions)
        )
    )
    yield from _training(result)


@as_text.register
def predictions(result: results.PredictResult, ranked: bool = False) -> Iterator[str]:
    """Each image's answer. `ranked` lists its best classes below that."""
    task = registry.named(result.task)
    for one in result.predictions:
        if not one.error:
            yield from task.describe(
                one if one.frame is None else replace(one, path=f"{one.path}, frame {one.frame}"),
                ranked,
            )


@as_text.register
def _report(result: results.ReportResult) -> Iterator[str]:
    yield from filter(None, [result.verdict, f"Wrote {result.out}"])


@as_text.register
def _study(result: StudyResult) -> Iterator[str]:
    for paragraph in plain_words.opening(result):
        yield from (paragraph, "")
    yield f"{'':28}{'training error':>16}{result.results[0].split + ' error':>14}{'paper':>10}"
    for entry in result.results:
        paper = f"{entry.paper_error:.2%}" if entry.paper_error else ""
        yield f"{entry.model:28}{entry.train_error:>16.2%}{entry.error:>14.2%}{paper:>10}"
    yield from (
        f"{claim.verdict + ':':11}{claim.claim} ({claim.evidence})." for claim in result.claims
    )
    yield result.conclusion
    yield f"Report: {result.report}"


@as_text.register
def _export(result: results.ExportResult) -> Iterator[str]:
    yield f"Wrote {result.out} ({result.bytes / 1e6:,.1f} MB)."
    same = f"On {counted(result.images, 'image')} {result.agreement:.1%} of its answers are the model's"
    yield f"{same}, and no score differs by more than {result.max_difference:.2g}."
    if result.calibration:
        yield f"Accuracy {result.accuracy:.2%} in int8, {result.source_accuracy:.2%} before, on '{result.split}'."
        yield f"Calibration: {result.calibration}. Convolutions left in floating point: {result.float_layers}."


@as_text.register
def _converted(result: results.ConvertResult) -> Iterator[str]:
    yield f"Wrote {result.out}"
    if result.images:
        images = f"{counted(result.images, 'image')} of the split '{result.split}'"
        yield f"On {images}, which it was not fitted to, {result.agreement:.1%} of its answers are the model's."
        yield f"Accuracy {result.accuracy:.1%} with a single head, {result.source_accuracy:.1%} before."


@as_text.register
def _served(result: results.Served) -> Iterator[str]:
    yield f"Stopped, after {counted(result.images, 'image')} in {counted(result.batches, 'batch')}."


@as_text.register
def _labelled(result: results.LabelResult) -> Iterator[str]:
    yield (
        f"{result.out} labels {counted(result.labelled, 'image')}."
        if result.labelled
        else "Nothing was labelled."
    )


@as_text.register
def _index(result: results.IndexResult) -> Iterator[str]:
    changes = f"{result.added:,} added, {result.changed:,} changed, {result.removed:,} removed"
    held = f"{result.out} holds {counted(result.images, 'image')}"
    yield f"{held} ({changes}), {result.encoding} in {result.dimensions:,} values."


@as_text.register
def _search(result: results.SearchResult) -> Iterator[str]:
    yield from (f"{match.score:6.3f}  {match.path}" for match in result.matches)
    if result.report:
        yield f"Report: {result.report}"


@as_text.register
def _check(result: results.CheckResult) -> Iterator[str]:
    splits = ", ".join(f"{name} {count:,}" for name, count in result.splits.items())
    groups = f" in {counted(result.groups, 'group')}" if result.groups else ""
    yield f"{counted(result.images, 'usable image')} ({splits}){groups}, for the task {result.task}."
    yield f"{counted(len(result.classes), 'class')}: {listing(result.classes, 20)}."
    for kind, problems in by_kind(result.problems).items():
        yield f"{kind} ({len(problems):,}):"
        yield from (
            f"  {problem.path}: {problem.detail}" for problem in problems[:PROBLEMS_OF_A_KIND]
        )
        if len(problems) > PROBLEMS_OF_A_KIND:
            yield "  --json lists the rest."
    yield "It can be trained on as it is." if result.problems else "No problems found."
    if result.report:
        yield f"Report: {result.report}"


@as_text.register
def _model(result: results.ModelInfo) -> Iterator[str]:
    if result.layers:
        cost = f"{result.parameters:,} parameters, {result.macs:,} multiply-adds"
        yield f"{result.architecture}: {result.depth} layers, {cost}"
        yield f"{'':8}{'output':>16}{'parameters':>14}{'multiply-adds':>18}"
    else:
        yield f"{result.architecture}: {result.depth} layers"
    for layer in result.layers:
        yield f"{layer.name:8}{'x'.join(map(str, layer.shape)):>16}{layer.parameters:>14,}{layer.macs:>18,}"
    if result.classes and result.preprocessing:
        yield f"{counted(len(result.classes), 'class')} ({result.task}): {listing(result.classes, 20)}"
        details = {
            "Preprocessing": result.preprocessing,
            "Detection": result.detection,
            "Origin": result.origin,
        }
        yield from (f"{name}: {value}" for name, value in details.items() if value)


@as_text.register
def _names(result: results.KnownNames) -> Iterator[str]:
    yield f"Architectures: {', '.join(result.architectures)}"
    yield "  The cifar- networks come at any depth 6n+2, or with -bottleneck 9n+2. -a, -b and -c choose the shortcut."
    yield "Pretrained weights:"
    yield from (f"  {name}: {repository}" for name, repository in result.weights.items())
    yield f"Recipes: {', '.join(result.recipes)}"
    yield f"Data: {', '.join(result.data)}"
