"""Each kind of result as the lines of text that its command prints."""

import functools
from collections.abc import Iterator
from dataclasses import replace

from resnetkit import results
from resnetkit.core.errors import counted, listing
from resnetkit.core.problems import by_kind
from resnetkit.core.progress import duration
from resnetkit.results.evaluation import testing_in_words
from resnetkit.results.studies import StudyResult
from resnetkit.studies import plain_words
from resnetkit.tasks import registry

PROBLEMS_OF_A_KIND = 20  # that `check` lists


@functools.singledispatch
def as_text(result: results.Result) -> Iterator[str]:
    """Yield the lines for a result. One that is only `Written` needs no function of its own."""
    assert isinstance(result, results.Written)
    yield f"Wrote {result.out}"


def predictions(result: results.PredictResult, ranked: bool = False) -> Iterator[str]:
    """Yield each readable image's answer. `ranked` lists its best classes below that."""
    task = registry.named(result.task)
    for prediction in result.predictions:
        if prediction.error:
            continue
        if prediction.frame is not None:
            prediction = replace(prediction, path=f"{prediction.path}, frame {prediction.frame}")
        yield from task.describe(prediction, ranked)


@as_text.register
def _evaluation(result: results.Evaluation) -> Iterator[str]:
    task, scored = registry.named(result.task), _what_was_scored(result)
    if result.split == "train":
        yield "There is no score on unseen images, so nothing says how well the model will do."
        if result.images:
            yield f"It has {task.score_text(result)} on {scored}, which it was trained on."
    else:
        yield from task.summary(result, scored)
    if result.report:
        yield f"Report: {result.report}"


def _what_was_scored(result: results.Evaluation) -> str:
    """Return words such as "200 images of the split 'val', in 50 groups, cross-fitted"."""
    images = counted(result.images, "image")
    if result.folds:
        parts = [images, f"each scored out of {result.folds} folds"]
    else:
        parts = [f"{images} of the split '{result.split}'"]
    if result.groups:
        parts.append(f"in {counted(result.groups, 'group')}")
    if result.cross_fitted and not result.folds:
        parts.append("cross-fitted")
    parts += testing_in_words(result)
    if result.ensemble:
        parts.append(f"with an ensemble of {len(result.ensemble) + 1}")
    return ", ".join(parts)


@as_text.register
def _training(result: results.TrainResult) -> Iterator[str]:
    decimals = 0 if result.images_per_second >= 10 else 1
    rate = f"{result.images_per_second:,.{decimals}f} images a second"
    trained = "new heads for DETR" if result.design == "detr" else result.architecture
    yield f"Trained {trained} in {duration(result.seconds)}, at {rate}."
    if len(result.stages) > 1:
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
    unseen = results.PredictResult(task=result.task, predictions=result.predictions)
    for line in predictions(unseen):
        yield f"  {line}"
    yield from _training(result)


@as_text.register
def _report(result: results.ReportResult) -> Iterator[str]:
    if result.verdict:
        yield result.verdict
    yield f"Wrote {result.out}"


@as_text.register
def _study(result: StudyResult) -> Iterator[str]:
    for paragraph in plain_words.opening(result):
        yield paragraph
        yield ""
    yield f"{'':28}{'training error':>16}{result.results[0].split + ' error':>14}{'paper':>10}"
    for entry in result.results:
        paper = f"{entry.paper_error:.2%}" if entry.paper_error else ""
        yield f"{entry.model:28}{entry.train_error:>16.2%}{entry.error:>14.2%}{paper:>10}"
    for claim in result.claims:
        yield f"{claim.verdict + ':':11}{claim.claim} ({claim.evidence})."
    yield result.conclusion
    yield f"Report: {result.report}"


@as_text.register
def _export(result: results.ExportResult) -> Iterator[str]:
    yield f"Wrote {result.out} ({result.bytes / 1e6:,.1f} MB)."
    yield f"On this machine it takes {result.latency_ms:,.1f} ms for one decoded image."
    yield (
        f"On {counted(result.images, 'image')} {result.agreement:.1%} of its answers are the "
        f"model's, and no score differs by more than {result.max_difference:.2g}."
    )
    if result.accuracy is not None:
        yield (
            f"Accuracy {result.accuracy:.2%} in int8, {result.source_accuracy:.2%} before, "
            f"on '{result.split}'."
        )
    elif result.relative_accuracy is not None:
        yield f"By the model's scores, int8 keeps {result.relative_accuracy:.1%} of its accuracy."
    if result.calibration:
        yield (
            f"Calibration: {result.calibration}. "
            f"Convolutions left in floating point: {result.float_layers}."
        )


@as_text.register
def _converted(result: results.ConvertResult) -> Iterator[str]:
    yield f"Wrote {result.out}"
    if result.images:
        yield (
            f"On {counted(result.images, 'image')} of the split '{result.split}', which it was not "
            f"fitted to, {result.agreement:.1%} of its answers are the model's."
        )
        yield (
            f"Accuracy {result.accuracy:.1%} with a single head, "
            f"{result.source_accuracy:.1%} before."
        )


@as_text.register
def _served(result: results.Served) -> Iterator[str]:
    yield f"Stopped, after {counted(result.images, 'image')} in {counted(result.batches, 'batch')}."


@as_text.register
def _labelled(result: results.LabelResult) -> Iterator[str]:
    if result.labelled:
        yield f"{result.out} labels {counted(result.labelled, 'image')}."
    else:
        yield "Nothing was labelled."


@as_text.register
def _index(result: results.IndexResult) -> Iterator[str]:
    changes = f"{result.added:,} added, {result.changed:,} changed, {result.removed:,} removed"
    yield (
        f"{result.out} holds {counted(result.images, 'image')} ({changes}), "
        f"{result.encoding} in {result.dimensions:,} values."
    )


@as_text.register
def _search(result: results.SearchResult) -> Iterator[str]:
    for match in result.matches:
        yield f"{match.score:6.3f}  {match.path}"
    if result.report:
        yield f"Report: {result.report}"


@as_text.register
def _check(result: results.CheckResult) -> Iterator[str]:
    splits = ", ".join(f"{name} {count:,}" for name, count in result.splits.items())
    groups = f" in {counted(result.groups, 'group')}" if result.groups else ""
    usable = counted(result.images, "usable image")
    yield f"{usable} ({splits}){groups}, for the task {result.task}."
    yield f"{counted(len(result.classes), 'class')}: {listing(result.classes, 20)}."
    if result.objects is not None:
        objects = counted(result.objects, "object")
        if result.crowds or result.difficult:
            marked = f"{counted(result.crowds or 0, 'crowd')} and {result.difficult:,} difficult"
            objects += f", including {marked}, which are neither trained on nor scored"
        yield f"{objects}."
    for kind, problems in by_kind(result.problems).items():
        yield f"{kind} ({len(problems):,}):"
        for problem in problems[:PROBLEMS_OF_A_KIND]:
            yield f"  {problem.path}: {problem.detail}"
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
    elif result.depth:
        yield f"{result.architecture}: {result.depth} layers"
    else:
        yield result.architecture
    for layer in result.layers:
        shape = "x".join(map(str, layer.shape))
        yield f"{layer.name:8}{shape:>16}{layer.parameters:>14,}{layer.macs:>18,}"
    if result.classes and result.preprocessing:
        classes = counted(len(result.classes), "class")
        yield f"{classes} ({result.task}): {listing(result.classes, 20)}"
        details = {
            "Preprocessing": result.preprocessing,
            "Detection": result.detection,
            "Segmentation": result.segmentation,
            "Origin": result.origin,
        }
        for name, value in details.items():
            if value:
                yield f"{name}: {value}"


@as_text.register
def _names(result: results.KnownNames) -> Iterator[str]:
    yield f"Architectures: {', '.join(result.architectures)}"
    yield (
        "  The cifar- networks come at any depth 6n+2, or with -bottleneck 9n+2. "
        "-a, -b and -c choose the shortcut."
    )
    yield "Pretrained weights:"
    for name, repository in result.weights.items():
        yield f"  {name}: {repository}"
    yield f"Recipes: {', '.join(result.recipes)}"
    yield f"Data: {', '.join(result.data)}"
