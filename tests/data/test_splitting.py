"""The validation split and the folds that we make."""

from dataclasses import replace

import numpy as np
import pytest
from helpers import labelled
from hypothesis import example, given
from hypothesis import strategies as st

from resnetkit.data import splitting
from resnetkit.data.groups import with_twins


def numbered(labels, groups=()):
    """Return a split whose images are named by position. One whose group is 0 stands alone."""
    split = labelled([str(index) for index in range(len(labels))], np.asarray(labels))
    by_name = {str(index): str(group) for index, group in enumerate(groups) if group}
    return replace(split, groups=by_name)


def held_out(split, seed=0, **options):
    return splitting.hold_out(split, 0.2, {}, seed, split.names, **options)


def can_spare_a_unit(split, units):
    """Whether a unit has a class of four or more images, and is not all that any class has."""
    class_sizes = split.counts(4)
    for unit in np.unique(units):
        counts = split.where(units == unit).counts(4)
        if counts[class_sizes >= 4].any() and (counts < class_sizes)[counts > 0].all():
            return True
    return False


# Each image's class, picture and group. Images with one picture are copies.
IMAGES = st.lists(
    st.tuples(st.integers(0, 3), st.integers(0, 60), st.integers(0, 40)), min_size=2, max_size=120
)


@given(IMAGES, st.integers(0, 9), st.booleans(), st.booleans())
@example([(index % 4, index // 2, index // 4) for index in range(80)], 0, True, False)
def test_groups_and_copies_stay_together_and_every_class_is_trained(images, seed, grouped, several):
    labels, pictures, groups = np.array(images).T
    if not grouped:
        groups = np.zeros_like(groups)
    split = numbered(labels[:, None] >= np.arange(4) if several else labels, groups)
    copies = {name: str(pictures.tolist().index(pictures[int(name)])) for name in split.names}
    units = splitting.units(split, copies)

    mask = splitting.hold_out(split, 0.2, copies, seed, split.names)
    assert mask.any() or not can_spare_a_unit(split, units)
    assert np.array_equal(split.where(~mask).counts(4) > 0, split.counts(4) > 0)
    assert np.array_equal(mask, splitting.hold_out(split, 0.2, copies, seed, split.names))
    folds = splitting.folds(with_twins(split, copies), 3, seed)
    assert len(set(folds)) == min(3, len(set(units)))
    for sides in (mask, folds):
        assert all(len(set(sides[pictures == picture])) == 1 for picture in pictures)
        assert all(len(set(sides[groups == group])) == 1 for group in groups if group)


def test_each_class_gives_about_its_fraction_by_the_seed():
    split = numbered(np.repeat([0, 1], [2000, 1000]))
    first, second = held_out(split, 0), held_out(split, 1)
    assert np.bincount(split.labels[first]) == pytest.approx([400, 200], rel=0.15)
    assert (first & second).sum() == pytest.approx(0.2 * first.sum(), rel=0.3)


@pytest.mark.parametrize("seed", range(5))
def test_new_labels_names_and_images_move_no_image(seed):
    generator = np.random.default_rng(seed)
    labels, contents = generator.integers(0, 3, 300), [f"content {index}" for index in range(300)]
    before = splitting.hold_out(numbered(labels[:150]), 0.2, {}, seed, contents[:150])
    labels[:30], order = generator.integers(0, 3, 30), generator.permutation(300)
    after = splitting.hold_out(
        numbered(labels[order]), 0.2, {}, seed, [contents[index] for index in order]
    )
    assert before.any()
    assert np.array_equal(after[order.argsort()][:150], before)


def test_a_group_keeps_its_side_as_it_grows():
    groups = np.arange(400) % 100 + 1
    before, after = (held_out(numbered(groups[:count] % 2, groups[:count])) for count in (100, 400))
    assert before.any()
    assert np.array_equal(after, np.tile(before, 4))


@pytest.mark.parametrize("seed", range(20))
def test_a_small_class_is_validated_and_keeps_half_of_its_images(seed):
    sizes = np.array([1, 2, 3, 4, 5, 6, 10])
    split = numbered(np.repeat(np.arange(7), sizes))
    counts = np.bincount(split.labels[held_out(split, seed)], minlength=7)
    assert ((counts > 0) == (sizes >= 4)).all()
    assert (2 * counts <= sizes).all()


@pytest.mark.parametrize("seed", range(10))
def test_a_few_large_groups_still_give_a_split(seed):
    videos = numbered(
        np.repeat([0, 0, 1, 1], [90, 10, 50, 50]), np.repeat([1, 2, 3, 4], [90, 10, 50, 50])
    )
    assert np.bincount(videos.labels[held_out(videos, seed)]).tolist() == [10, 50]
    sites = numbered(np.repeat([0, 1, 0, 1], [60, 40, 40, 60]), np.repeat([1, 2], 100))
    assert held_out(sites, seed).sum() == 100


@pytest.mark.parametrize("seed", range(20))
def test_three_of_ten_videos_are_held_out_at_least(seed):
    videos = numbered(np.arange(200) % 2, np.arange(200) // 20 + 1)
    assert 60 <= held_out(videos, seed).sum() <= 100


def test_others_take_the_place_of_barred_images():
    split = numbered(np.arange(1000) % 2)
    barred = np.arange(1000) < 700
    mask = held_out(split, barred=barred)
    assert (mask.sum(), (mask & barred).sum()) == (200, 0)


def test_samples_and_folds_are_even_and_those_of_the_first_release():
    split = numbered(np.repeat([0, 1], [10, 5]))
    assert np.flatnonzero(splitting.sample(split, 0.4, 0)).tolist() == [2, 4, 7, 9, 10, 13]
    folds = splitting.folds(with_twins(split, {"3": "0"}), 5, 0)
    assert folds.tolist() == [4, 1, 0, 4, 2, 3, 0, 1, 2, 3, 4, 1, 2, 0, 3]
