"""`convert --single-head`: the nearest model that timm and torchvision can hold.

It is the same network, with one newly fitted last layer in place of its heads.
"""

import copy
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from resnetkit.config.card import Card
from resnetkit.config.reading import ReadOptions
from resnetkit.config.recipes import RecipeContext
from resnetkit.core.errors import Interrupted, ResnetkitError, listing
from resnetkit.core.files import PathLike
from resnetkit.core.problems import as_problems
from resnetkit.core.progress import Reporter
from resnetkit.data import splitting
from resnetkit.data.checks import inspection
from resnetkit.data.dataset import Data, Split, training_images
from resnetkit.results import ConvertResult
from resnetkit.results.runs import Run, StoredPlan, plan_of_model
from resnetkit.runtime import Runtime
from resnetkit.tasks import continuing
from resnetkit.tasks.classification import heads, recall_targets, recipes, selection
from resnetkit.tasks.classification.context import ClassifierContext, HeadLogits
from resnetkit.tasks.classification.evaluator import split_logits
from resnetkit.tasks.classification.recall_targets import Evidence
from resnetkit.tasks.classification.recipes import HEAD_PHASE, ClassifierRecipe
from resnetkit.tasks.classification.schemes import LabelScheme
from resnetkit.tasks.features import FeatureExtractor, SplitFeatures, read_features
from resnetkit.tasks.splits import Splits, decide, divide
from resnetkit.tasks.trainer import FINETUNE
from resnetkit.training.job import Job
from resnetkit.weights.file import Model
from resnetkit.workflows import scoring
from resnetkit.workflows.models import classifier_of

# The settings that the new layer takes over from a fine-tuned run.
HEAD_SETTINGS = ("seed", "balance", "head_decay", "head_whitening", "head_images")


def fit_single_head(
    original: Model,
    source: PathLike,
    data: Data,
    read_options: ReadOptions,
    runtime: Runtime,
    reporter: Reporter,
) -> tuple[Model, ConvertResult]:
    """Return the model with a new, calibrated last layer, and how it compares with the original.

    `source` is the MODEL that `original` was loaded from. Without `data`, the images are those of
    its run.
    """
    plan = plan_of_model(source)
    recipe = _head_recipe(original.card, plan)
    if data is None:
        data = _data_of_run(plan, source)
    splits = _open_splits(original.card, source, data, read_options, recipe, runtime, reporter)
    original_classifier = classifier_of(original, runtime)
    scheme = original_classifier.scheme
    model = _without_extras(original)
    extractor = FeatureExtractor(model, runtime)

    def read(name: str, split: Split) -> SplitFeatures:
        features = read_features(extractor, split, reporter, f"features of {name}")
        reporter.note_problems(as_problems(features.unreadable))
        return features

    train = read("train", heads.fitting_sample(splits.train, recipe))
    held_out = [read(name, split) for name, split in splits.held_out.items()]  # val, then test
    head = _fit_last_layer(train, scheme, splits, recipe, runtime)
    head.layer.copy_to(model.network.head.fc)
    # Neither a temperature nor a recall's threshold is chosen for accuracy, so their images may be
    # measured on too.
    card = _calibrate(model.card, scheme, head, train.split, held_out[0])

    measured = held_out[-1].split
    logits = head.layer(held_out[-1].features.last).numpy()
    per_image = split_logits(measured, original_classifier, runtime.group, reporter)
    original_logits = np.array(per_image.results)
    answers = scheme.best_classes(card, scheme.scores(card, logits))
    original_scores = scheme.scores(original.card, original_logits)
    comparison = ConvertResult(
        out="",
        agreement=float(np.mean(answers == scheme.best_classes(original.card, original_scores))),
        images=len(measured),
        split=splits.final[0],
        accuracy=scheme.score_logits(card, measured, logits),
        source_accuracy=scheme.score_logits(original.card, measured, original_logits),
    )
    return replace(model, card=card), comparison


def _fit_last_layer(
    train: SplitFeatures,
    scheme: LabelScheme,
    splits: Splits,
    recipe: ClassifierRecipe,
    runtime: Runtime,
) -> heads.FittedHead:
    """Fit the layer as a fine-tune would, in a run folder that is thrown away."""
    with tempfile.TemporaryDirectory(prefix="resnetkit-") as folder:
        job = Job(Run(folder), recipe, runtime, Reporter(), compiled=False)
        context = ClassifierContext(scheme, splits, job)
        try:
            return heads.fit_head(HEAD_PHASE, train.features.last, train.split, context)
        except Interrupted:  # its message is about resuming a run
            raise Interrupted("Stopped. Nothing was written.") from None


def _calibrate(
    card: Card, scheme: LabelScheme, head: heads.FittedHead, train: Split, held_out: SplitFeatures
) -> Card:
    """Return `card`, calibrated on `held_out`, and on some of `train` if those are few."""
    splits, logits = [held_out.split], [head.layer(held_out.features.last).numpy()]
    scarce = recall_targets.scarce_classes(card, held_out.split)
    are_few = len(held_out.split) < selection.ENOUGH_TO_CALIBRATE or scarce.any()
    if are_few and head.out_of_fold_logits is not None:
        out_of_fold = np.concatenate(list(head.out_of_fold_logits))
        sample = selection.calibration_sample(HeadLogits(train, out_of_fold[:, None]), scarce)
        if sample:
            splits.append(sample.split)
            logits.append(sample.logits[:, 0])
    evidence = Evidence.joined(splits, logits)
    card = selection.calibrate(scheme, card, evidence.logits, evidence.labels)
    return recall_targets.fit(scheme, card, evidence)


def _without_extras(original: Model) -> Model:
    """Return a copy with no intermediate head, mirroring or calibration, and no mean image."""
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


def _head_recipe(card: Card, plan: StoredPlan | None) -> ClassifierRecipe:
    """Return the recipe `finetune`, of which only the settings for heads are used."""
    settings = {"name": FINETUNE, "model": card.architecture}
    if plan and plan.settings["name"] == FINETUNE:
        settings |= {key: plan.settings[key] for key in HEAD_SETTINGS if key in plan.settings}
    context = RecipeContext(
        architecture=card.spec,
        images=1,
        side=None,
        fixed_size=card.preprocessing.size,
        mirrorable=False,
        accelerated=False,
        device_memory=0,
    )
    return recipes.resolve(settings, context)


def _data_of_run(plan: StoredPlan | None, source: PathLike) -> list[str]:
    """Return the paths of the data that the run `source` was trained on."""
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
    """Return the images to fit to, and held-out ones that neither model has learnt from."""
    dataset, by_name = scoring.open_splits(source, card, data, read_options, reporter)
    train = training_images(by_name)
    counts = train.counts(len(card.classes)) if train else np.zeros(len(card.classes))
    if train is None or not counts.all():
        lacking = [name for name, count in zip(card.classes, counts, strict=True) if not count]
        raise ResnetkitError(
            f"{dataset.path} has no training images of {listing(lacking)}, which the new last "
            "layer would forget. Give --data with images of every class."
        )
    dataset = replace(dataset, classes=card.classes, splits=by_name)
    if dataset.size <= recipe.data.check_limit:
        checked = inspection.check_files(dataset, runtime.threads, reporter)
    else:
        checked = inspection.check_listing(dataset)
    fraction = splitting.VALIDATION_FRACTION if len(by_name) == 1 else 0
    learnt = continuing.learnt_by(source, card)
    divided = decide(checked, learnt, fraction, recipe, runtime, reporter)
    splits = divide(divided.dataset, divided.held_out)
    if not splits.held_out:
        raise ResnetkitError(
            f"{dataset.path} has no images to spare that the model was not trained on, so the new "
            "last layer cannot be measured. Give --data with more images, or train with "
            "--set intermediate_head=false."
        )
    return splits
