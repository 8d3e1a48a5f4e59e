"""The validation split and the folds that we make."""

from dataclasses import replace

import numpy as np
import pytest
from helpers import labelled
from hypothesis import given
from hypothesis import strategies as st

from resnetkit.data import splitting
from resnetkit.data.groups import with_twins


def numbered(labels, groups=()):
    split = labelled([str(index) for index in range(len(labels))], np.asarray(labels))
    return replace(
        split,
        groups={
            name: str(group) for name, group in zip(split.names, groups, strict=False) if group
        },
    )


def held(split, seed=0, share=0.2, **options):
    return splitting.hold_out(split, share, {}, seed, split.names, **options)


IMAGES = st.lists(
    st.tuples(st.integers(0, 3), st.integers(0, 60), st.integers(0, 40)), min_size=2, max_size=120
)


@given(IMAGES, st.integers(0, 9), st.booleans(), st.booleans())
def test_groups_and_copies_stay_together_and_every_class_is_trained(images, seed, grouped, several):
    labels, pictures, groups = map(np.array, zip(*images, strict=True))
    groups *= grouped
    split = numbered(labels[:, None] >= np.arange(4) if several else labels, groups)
    copies = {name: str(pictures.tolist().index(pictures[int(name)])) for name in split.names}
    mask = splitting.hold_out(split, 0.2, copies, seed, split.names)
    assert np.array_equal(split.where(~mask).counts(4) > 0, split.counts(4) > 0)
    assert np.array_equal(mask, splitting.hold_out(split, 0.2, copies, seed, split.names))
    for sides in (mask, splitting.folds(with_twins(split, copies), 3, seed)):
        assert all(len(set(sides[pictures == one])) == 1 for one in pictures)
        assert all(len(set(sides[groups == one])) == 1 for one in groups if one)


def test_each_class_gives_about_its_share_by_the_seed():
    split = numbered(np.repeat([0, 1], [2000, 1000]))
    first, second = held(split, 0), held(split, 1)
    assert np.bincount(split.labels[first]) == pytest.approx([400, 200], rel=0.15)
    assert (first & second).sum() == pytest.approx(0.2 * first.sum(), rel=0.3)


@pytest.mark.parametrize("seed", range(5))
def test_new_labels_names_and_images_move_no_image(seed):
    generator = np.random.default_rng(seed)
    labels, contents = generator.integers(0, 3, 300), [f"content {index}" for index in range(300)]
    before = splitting.hold_out(numbered(labels[:150]), 0.2, {}, seed, contents[:150])
    labels[:30], order = generator.integers(0, 3, 30), generator.permutation(300)
    after = splitting.hold_out(
        numbered(labels[order]), 0.2, {}, seed, [contents[at] for at in order]
    )
    assert np.array_equal(after[order.argsort()][:150], before)


def test_a_group_keeps_its_side_as_it_grows():
    groups = np.arange(400) % 100 + 1
    before, after = (held(numbered(groups[:count] % 2, groups[:count])) for count in (100, 400))
    assert np.array_equal(after, np.tile(before, 4))


@pytest.mark.parametrize("seed", range(20))
def test_a_small_class_is_validated_and_keeps_half_of_its_images(seed):
    sizes = np.array([1, 2, 3, 4, 5, 6, 10])
    split = numbered(np.repeat(np.arange(7), sizes))
    counts = np.bincount(split.labels[held(split, seed)], minlength=7)
    assert ((counts > 0) == (sizes >= 4)).all()
    assert (2 * counts <= sizes).all()


@pytest.mark.parametrize("seed", range(10))
def test_a_few_large_groups_still_give_a_split(seed):
    videos = numbered(
        np.repeat([0, 0, 1, 1], [90, 10, 50, 50]), np.repeat([1, 2, 3, 4], [90, 10, 50, 50])
    )
    assert np.bincount(videos.labels[held(videos, seed)]).tolist() == [10, 50]
    sites = numbered(np.repeat([0, 1, 0, 1], [60, 40, 40, 60]), np.repeat([1, 2], 100))
    assert held(sites, seed).sum() == 100


@pytest.mark.parametrize("seed", range(20))
def test_three_of_ten_videos_are_held_out_at_least(seed):
    videos = numbered(np.arange(200) % 2, np.arange(200) // 20 + 1)
    assert 60 <= held(videos, seed).sum() <= 100


def test_others_take_the_place_of_barred_images():
    split = numbered(np.arange(1000) % 2)
    mask = held(split, barred=(barred := np.arange(1000) < 700))
    assert (mask.sum(), (mask & barred).sum()) == (200, 0)


def test_samples_and_folds_are_even_and_those_of_the_first_release():
    split = numbered(np.repeat([0, 1], [10, 5]))
    assert np.flatnonzero(splitting.sample(split, 0.4, 0)).tolist() == [2, 4, 7, 9, 10, 13]
    assert splitting.folds(with_twins(split, {"3": "0"}), 5, 0).tolist() == [
        4,
        1,
        0,
        4,
        2,
        3,
        0,
        1,
        2,
        3,
        4,
        1,
        2,
        0,
        3,
    ]
