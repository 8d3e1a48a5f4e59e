"""`--unlabelled`: photos that the teacher labels, and that then join the training split.

The teacher scores each whole photo once. Those scores are the photo's soft label, for the heads and
for tuning alike, so an epoch costs no more than one without a teacher.

The photos are never scored. Nor may they flatter the score: one that is a copy or a near twin of a
scored image, or in its group, would show the student the teacher's answer for it, and is left out.

Shapes:
    scores  (N, classes), under the student's classes
"""

import hashlib
from dataclasses import dataclass, replace

import numpy as np
import torch
from PIL import Image

from resnetkit.config import training_record
from resnetkit.core.errors import ResnetkitError, counted
from resnetkit.data import groups, splitting
from resnetkit.data.checks import hashes, twins
from resnetkit.data.checks.inspection import Checked
from resnetkit.data.dataset import UNLABELLED, Dataset, LabelKind, Split
from resnetkit.data.sources.wrappers import Gathered
from resnetkit.tasks import planning
from resnetkit.tasks.classification.context import ClassifierContext
from resnetkit.tasks.classification.recipes import ClassifierRecipe
from resnetkit.tasks.classification.schemes import LabelScheme
from resnetkit.tasks.classification.teacher import Teacher
from resnetkit.tasks.splits import DividedData, Splits, divide, related
from resnetkit.tasks.trainer import TrainingSetup

SCORES_CACHE = "teacher-scores"


@dataclass(frozen=True)
class UnlabelledPhotos:
    """The photos that a run learns from."""

    split: Split  # whose labels mean nothing
    digest: str  # of all the folder's images, by which a resumed run knows them
    scores: np.ndarray | None = None  # a resumed run has them among its checkpoints instead


def admit(
    folder: Dataset,
    data: DividedData,
    recipe: ClassifierRecipe,
    teacher: Teacher,
    scheme: LabelScheme,
    setup: TrainingSetup,
    thumbnail_side: int | None,
) -> tuple[UnlabelledPhotos, DividedData]:
    """Return the photos of `folder` to learn from, and `data` with its record of them."""
    reporter, splits = setup.reporter, divide(data.dataset, data.held_out)
    folder = groups.by_pattern(folder, recipe.data.group, reporter, must_match=False)
    file_hashes = hashes.by_name(folder)
    digest = hashlib.sha256(ascii(file_hashes).encode()).hexdigest()
    photos = _without_labelled(folder, file_hashes, data)

    scored = _scored_images(splits, data, recipe)
    together = Dataset(folder.path, splits.classes, {UNLABELLED: photos, **scored})
    checked = _check(together, data, recipe, setup, thumbnail_side)
    photos = checked.dataset.splits[UNLABELLED]
    if setup.resumed:
        photos = photos.where(~photos.among(data.division.left_out))
        return UnlabelledPhotos(photos, digest), data

    scores = teacher.scores(photos, scheme, splits.classes, reporter)
    photos = _with_likeliest_labels(photos, scores, splits.train.label_kind)
    left_out = setup.runtime.group.decide(
        lambda: _related_to_scored(photos, checked, recipe, setup), list[str]
    )
    is_kept = ~photos.among(left_out)
    photos = photos.where(is_kept)
    if not len(photos):
        raise ResnetkitError(
            f"Each photo in {folder.path} is a copy or a near twin of a scored image, or in a "
            "group with one. Give --unlabelled other photos."
        )
    reporter.note(
        f"The teacher has labelled {counted(len(photos), 'photo')} of the {folder.size:,} in "
        f"{folder.path}. They are trained on, and never scored."
    )
    learnt = {training_record.digest(file_hashes.get(name, "")) for name in photos.names} - {""}
    division = replace(data.division, left_out=data.division.left_out + left_out)
    data = replace(data, division=division, learnt=data.learnt | learnt)
    return UnlabelledPhotos(photos, digest, scores[is_kept]), data


def with_photos(splits: Splits, photos: UnlabelledPhotos | None) -> Splits:
    """Return `splits` with any photos at the end of `train`, where they await their labels."""
    if photos is None:
        return splits
    train, added = splits.train, photos.split
    origins = {name: (split.source, name) for split in (train, added) for name in split.names}
    no_labels = np.zeros((len(added), *train.labels.shape[1:]), train.labels.dtype)
    train = replace(
        train,
        names=train.names + added.names,
        labels=np.concatenate([train.labels, no_labels]),
        source=_SideBySide(origins),
        groups={**train.groups, **added.groups},
        unscored=train.unscored.union(added.names),
    )
    return replace(splits, train=train)


def with_soft_labels(context: ClassifierContext, photos: UnlabelledPhotos) -> ClassifierContext:
    """Return `context`, whose splits are `with_photos`, with the teacher's labels for those."""
    job, splits = context.job, context.splits

    def teacher_scores() -> dict[str, torch.Tensor]:
        assert context.teacher
        scores = photos.scores
        if scores is None:  # the run was stopped before it had stored them
            scores = context.teacher.scores(
                photos.split, context.scheme, splits.classes, job.reporter
            )
        return {"scores": torch.from_numpy(scores)}

    scores = job.checkpoints.remember(SCORES_CACHE, teacher_scores)["scores"].numpy()
    added = _with_likeliest_labels(photos.split, scores, splits.train.label_kind)
    labels = np.concatenate([splits.train.labels[: -len(added)], added.labels])
    return replace(
        context,
        splits=replace(splits, train=replace(splits.train, labels=labels)),
        soft_labels=dict(zip(added.names, scores, strict=True)),
    )


class _SideBySide(Gathered):
    """Images from sources that each keep their own window and thumbnails."""

    def image(self, name: str, short_side: int | None = None) -> Image.Image:
        source, name_in_source = self.origins[name]
        return source.image(name_in_source, short_side)


def _without_labelled(folder: Dataset, file_hashes: dict[str, str], data: DividedData) -> Split:
    """Return the photos that the labelled data lacks. The folder may well hold both."""
    labelled = set((data.file_hashes or hashes.by_name(data.checked.dataset)).values())
    photos = folder.first_split
    photos = photos.where(np.array([file_hashes.get(n) not in labelled for n in photos.names]))
    if not len(photos):
        raise ResnetkitError(
            f"Each photo in {folder.path} is in the labelled data too. "
            "Give --unlabelled other photos, or leave it out."
        )
    return photos


def _scored_images(splits: Splits, data: DividedData, recipe: ClassifierRecipe) -> dict[str, Split]:
    """Return the splits that the run scores, in the user's own groups and not those of twins."""
    scored = dict(splits.held_out)
    if data.folds or recipe.recall:  # out-of-fold scores choose thresholds too
        scored["folds"] = splits.train.scorable
    named_groups = groups.by_image(data.checked.dataset)
    return {name: replace(split.uncached(), groups=named_groups) for name, split in scored.items()}


def _check(
    together: Dataset,
    data: DividedData,
    recipe: ClassifierRecipe,
    setup: TrainingSetup,
    thumbnail_side: int | None,
) -> Checked:
    """Decode the photos beside the scored images, and note what is wrong with any photo."""
    windowing = data.checked.dataset.windowing
    checked = planning.check_images(
        replace(setup, dataset=together), recipe, windowing, thumbnail_side
    )
    if UNLABELLED not in checked.dataset.splits:
        raise ResnetkitError(f"No unlabelled image in {together.path} is readable.")
    names = set(together.splits[UNLABELLED].names)
    needs_labels = ("conflict", "duplicate", "leak")  # kinds of problem
    setup.reporter.note_problems(
        problem
        for problem in checked.dataset.problems
        if problem.path in names and problem.kind not in needs_labels
    )
    return checked


def _with_likeliest_labels(photos: Split, scores: np.ndarray, kind: LabelKind) -> Split:
    labels = scores.argmax(1) if kind is LabelKind.ONE_CLASS else scores >= 0.5
    return replace(photos, labels=labels, label_kind=kind)


def _related_to_scored(
    photos: Split, checked: Checked, recipe: ClassifierRecipe, setup: TrainingSetup
) -> list[str]:
    """Return the photos that are copies or near twins of scored images, or in their groups."""
    scored = [split for name, split in checked.dataset.splits.items() if name != UNLABELLED]
    first_twin = checked.duplicates
    if scored and recipe.data.twins:
        searched = [photos, *scored]
        if sum(map(len, searched)) > twins.MOST_IMAGES:
            raise ResnetkitError(
                f"Near twins are looked for among up to {twins.MOST_IMAGES:,} images. Give fewer "
                "unlabelled ones or, if they are unrelated to the scored ones, --set twins=false."
            )
        search = twins.find(searched, setup.runtime.threads, setup.reporter)
        first_twin = splitting.merge_twins(first_twin, search.first_twin)
    return photos.where(related(photos, scored, first_twin)).names
