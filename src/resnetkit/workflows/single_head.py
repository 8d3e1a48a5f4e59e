"""The nearest model that timm and torchvision can hold: the same network, with one newly fitted last layer."""

import copy
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from resnetkit.config.card import Card
from resnetkit.config.reading import ReadOptions
from resnetkit.config.recipes import RecipeContext
from resnetkit.core.errors import Interrupted, ResnetkitError, listing
from resnetkit.core.files import PathLike
from resnetkit.core.problems import as_problems
from resnetkit.core.progress import Reporter
from resnetkit.data import splitting
from resnetkit.data.checks import inspection
from resnetkit.data.dataset import UNSPLIT, Data, Split
from resnetkit.results import ConvertResult
from resnetkit.results.runs import Run, StoredPlan, plan_of_model
from resnetkit.runtime import Runtime
from resnetkit.tasks import continuing
from resnetkit.tasks.classification import calibration, cross_validation, head_phase, recipes
from resnetkit.tasks.classification.context import HEAD_PHASE, Context, HeadLogits
from resnetkit.tasks.classification.evaluator import logits_of
from resnetkit.tasks.classification.features import features_of, side_by_side
from resnetkit.tasks.classification.settings import ClassifierRecipe
from resnetkit.tasks.splits import Splits, decide, divide
from resnetkit.tasks.trainer import FINETUNE
from resnetkit.training.job import Job
from resnetkit.weights.file import Model
from resnetkit.workflows import scoring
from resnetkit.workflows.models import classifier_of

HEAD_SETTINGS = (
    "seed",
    "balance",
    "head_decay",
    "head_whitening",
    "head_images",
)  # taken over from a fine-tuned run


def fit_single_head(
    original: Model,
    source: PathLike,
    data: Data,
    read_options: ReadOptions,
    runtime: Runtime,
    reporter: Reporter,
) -> tuple[Model, ConvertResult]:
    """Fits and calibrates the new last layer. Returns the new model, and how it compares with the original.

    `source` is the MODEL that `original` was loaded from. Without `data`, the images are those of its run.
    """
    plan = plan_of_model(source)
    recipe = _recipe(original.card, plan)
    data = _data_of_run(plan, source) if data is None else data
    splits = _open_splits(original.card, source, data, read_options, recipe, runtime, reporter)
    model = _without_extras(original)
    classifier = classifier_of(model, runtime)
    scheme = classifier.scheme

    def features(name: str, split: Split) -> tuple[Split, Tensor]:
        extracted = features_of(
            split, classifier, side_by_side, runtime.group, reporter, f"features of {name}"
        )
        reporter.note_problems(as_problems(extracted.unreadable))
        return extracted.split, extracted.values

    train, train_features = features("train", splits.train)
    held_out = {name: features(name, split) for name, split in splits.held_out.items()}
    with tempfile.TemporaryDirectory(prefix="resnetkit-") as folder:
        job = Job(Run(folder), recipe, runtime, Reporter(), compiled=False)
        context = Context(scheme, splits, job, None)
        try:
            head = head_phase.fit(HEAD_PHASE, train_features, train, context)
        except Interrupted:  # its message is about resuming a run
            raise Interrupted("Stopped. Nothing was written.") from None
    head.copy_to(model.network.head.fc)

    def logits(name: str) -> np.ndarray:
        return (held_out[name][1] @ head.weight.T + head.bias).numpy()

    # Calibration changes neither the best label nor mAP, so its images may also be the ones that are measured.
    calibration_name, measured_name = next(iter(held_out)), splits.final[0]
    calibration_logits, labels = logits(calibration_name), held_out[calibration_name][0].labels
    if len(labels) < cross_validation.ENOUGH_VALIDATION and head.out_of_fold_logits is not None:
        out_of_fold = HeadLogits(
            train, np.concatenate(list(head.out_of_fold_logits))[:, None]
        ).scorable()
        if extra := cross_validation.calibration_sample(out_of_fold, context):
            calibration_logits = np.concatenate([calibration_logits, extra.logits[:, 0]])
            labels = np.concatenate([labels, extra.split.labels])
    card = model.card.changed(thresholds=scheme.default_thresholds(len(model.card.classes)))
    card = calibration.calibrated(scheme, card, calibration_logits, labels)

    measured, new_logits = held_out[measured_name][0], logits(measured_name)
    original_logits = np.array(
        logits_of(measured, classifier_of(original, runtime), runtime.group, reporter).results
    )
    comparison = ConvertResult(
        out="",
        agreement=float(np.mean(new_logits.argmax(1) == original_logits.argmax(1))),
        images=len(measured),
        split=measured_name,
        accuracy=scheme.score(scheme.evaluate_logits(card, measured_name, measured, new_logits)),
        source_accuracy=scheme.score(
            scheme.evaluate_logits(original.card, measured_name, measured, original_logits)
        ),
    )
    return replace(model, card=card), comparison


def _without_extras(original: Model) -> Model:
    """A copy with no intermediate head, no mirroring and no calibration, and a mean colour for any mean image."""
    network = copy.deepcopy(original.network)
    network.intermediate = None
    preprocessing = original.card.preprocessing.changed(mirror=False, per_pixel_mean=False)
    if original.mean_image is not None:
        mean_colour = torch.tensor(preprocessing.mean) + original.mean_image.mean((0, 1))
        preprocessing = preprocessing.changed(mean=mean_colour.tolist())
    card = original.card.changed(
        preprocessing=preprocessing, intermediate_head=False, temperature=1.0, unfamiliar_above=None
    )
    return Model(card, network)


def _recipe(card: Card, plan: StoredPlan | None) -> ClassifierRecipe:
    """The recipe `finetune`, of which only the settings for heads are used."""
    settings = {"name": FINETUNE, "model": card.architecture}
    if plan and plan.settings["name"] == FINETUNE:
        settings |= {key: plan.settings[key] for key in HEAD_SETTINGS if key in plan.settings}
    situation = RecipeContext(
        architecture=card.spec,
        images=1,
        side=None,
        fixed_size=card.preprocessing.size,
        mirrorable=False,
        accelerated=False,
        device_memory=0,
    )
    return recipes.resolve(settings, situation)


def _data_of_run(plan: StoredPlan | None, source: PathLike) -> list[str]:
    remedy = "--single-head fits a last layer to labelled images. Give them with --data."
    if plan is None:
        raise ResnetkitError(f"{source} is not a run folder, so its data is not known. {remedy}")
    paths = plan.manifest.all_data
    for path in paths:
        if not Path(path).exists():
            raise ResnetkitError(f"The data of {source} is not at {path}. {remedy}")
    return paths


def _open_splits(
    card: Card,
    source: PathLike,
    data: Data,
    read_options: ReadOptions,
    recipe: ClassifierRecipe,
    runtime: Runtime,
    reporter: Reporter,
) -> Splits:
    """The images to fit to, and held-out ones that neither the original nor the new layer has learnt from."""
    dataset, by_name = scoring.open_splits(source, card, data, read_options, reporter)
    train = by_name.get("train") or by_name.get(UNSPLIT)
    counts = train.counts(len(card.classes)) if train else np.zeros(len(card.classes))
    if train is None or not counts.all():
        lacking = [name for name, count in zip(card.classes, counts, strict=True) if not count]
        raise ResnetkitError(
            f"{dataset.path} has no training images of {listing(lacking)}, which the new last layer would forget. "
            "Give --data with images of every class."
        )
    dataset = replace(dataset, classes=card.classes, splits=by_name)
    is_checked = dataset.size <= recipe.data.check_limit
    checked = (
        inspection.check_files(dataset, runtime.threads, reporter)
        if is_checked
        else inspection.check_listing(dataset)
    )
    fraction = splitting.VALIDATION_FRACTION if len(by_name) == 1 else 0
    learnt = continuing.learnt_by(source, card)
    divided = decide(checked, learnt, fraction, recipe, runtime, reporter)
    splits = divide(divided.dataset, divided.held_out)
    if not splits.held_out:
        raise ResnetkitError(
            f"{dataset.path} has no images to spare that the model was not trained on, so the new last layer "
            "cannot be measured. Give --data with more images, or train with --set intermediate_head=false."
        )
    if len(splits.train) <= recipe.head.images:
        return splits
    chosen = splitting.sample(splits.train, recipe.head.images / len(splits.train), recipe.seed)
    return replace(splits, train=splits.train.where(chosen))
