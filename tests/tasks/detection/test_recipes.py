"""The image size and the anchors that the default recipe for boxes fits to the data."""

import numpy as np
import pytest

from resnetkit.config import architectures
from resnetkit.config.recipes import RecipeContext
from resnetkit.core.errors import ResnetkitError
from resnetkit.tasks.detection import recipes


def fitted(image_size, object_sizes, labels=None, gpu=False, start=None, **given):
    """Return the recipe for images of one size, each of which has one of the objects."""
    count = len(object_sizes)
    data = recipes.BoxData(
        image_sizes=np.tile(image_size, (count, 1)),
        object_images=np.arange(count),
        object_sizes=np.array(object_sizes, float),
        centres=np.array(object_sizes) / 2,
        labels=np.array(labels or [0] * count),
    )
    context = RecipeContext(
        architecture=architectures.parse("resnet18"),
        images=count,
        side=None,
        fixed_size=None,
        mirrorable=True,
        accelerated=gpu,
        device_memory=0,
        filter_scale=0.02,
    )
    return recipes.resolve({"name": "finetune", "model": "resnet18", **given}, context, data, start)


@pytest.mark.parametrize(
    ("image", "side", "gpu", "size"),
    [
        ((1600, 1200), 100, False, 384),  # 30 px of object needs 360, and sizes are multiples of 32
        ((1600, 1200), 600, False, 256),  # large objects do not make the image tiny
        ((1600, 1200), 10, False, 640),  # the most that a CPU is given
        ((1600, 1200), 10, True, 1024),
        ((128, 96), 4, False, 192),  # an image is enlarged at most twice
    ],
)
def test_the_size_gives_a_typical_object_enough_pixels(image, side, gpu, size):
    assert fitted(image, [(side, side)] * 9, gpu=gpu, tile=None).data.size == size


@pytest.mark.parametrize(
    ("image", "sides", "given", "size", "tile"),
    [
        ((6000, 4000), [40] * 9, {}, 320, 427),  # 40 px become 30
        ((6000, 4000), [20] * 9, {}, 320, 320),  # as they are
        ((1920, 1080), [8] * 9, {}, 320, 213),  # enlarged, to 12 px
        ((6000, 4000), [30] * 7 + [200] * 2, {}, 608, 608),  # with room for the large ones
        ((6000, 4000), [40] * 9, {"size": 480}, 480, 640),
        ((1600, 1200), [100] * 9, {"tile": 800}, 256, 800),
        ((4000, 3000), [900] * 9, {}, 256, None),
        ((4000, 3000), [100] * 9, {}, 640, None),  # 21 px are left
        ((640, 640), [8] * 9, {}, 640, None),  # small, but nothing shrinks them
        ((6000, 4000), [40] * 9, {"name": "paper"}, 600, None),
    ],
)
def test_tiles_are_for_objects_that_would_shrink_out_of_sight(image, sides, given, size, tile):
    recipe = fitted(image, np.c_[sides, sides], **given)
    assert (recipe.data.size, recipe.detector.tile) == (size, tile)


@pytest.mark.parametrize(("small_objects", "has_tiles"), [(1, False), (4, True)])
def test_a_rare_class_does_not_bring_tiles_and_a_common_one_does(small_objects, has_tiles):
    object_sizes = [(900, 900)] * 40 + [(30, 30)] * small_objects
    recipe = fitted((4000, 3000), object_sizes, labels=[0] * 40 + [1] * small_objects)
    assert bool(recipe.detector.tile) == has_tiles


def test_a_few_large_images_give_a_run_of_the_usual_length_and_anchors_at_the_crops_scale():
    recipe = fitted((6000, 4000), [(40, 40)] * 9)
    assert recipe.schedule.steps * recipe.data.batch_size == pytest.approx(2900, rel=0.05)
    assert recipe.detector.anchor_sizes[0] == 30


@pytest.mark.parametrize(
    ("side", "given", "window", "crops", "batch_size"),
    [
        (30, {}, 256, 5, 8),  # 640 x 480 holds 4.7 of them
        (300, {"size": 480}, 320, 3, 8),  # with room for the objects
        (30, {"window": 128}, 128, 19, 8),
        (30, {"window": None}, None, 1, 4),
        (30, {"size": 160}, None, 1, 4),  # the whole image is smaller than a crop
        (30, {"name": "paper"}, None, 1, 2),
    ],
)
def test_an_epoch_of_windows_covers_the_images_once(side, given, window, crops, batch_size):
    recipe = fitted((640, 480), [(side, side)] * 40, epochs=3, **given)
    assert recipe.training.window == window
    assert recipe.training.crops == crops
    assert recipe.data.batch_size == batch_size
    assert recipe.schedule.steps * batch_size == 3 * 40 * crops


def test_a_trained_detector_keeps_its_width_and_statistics_and_torchvisions_its_loss():
    def settings(**start):
        recipe = fitted((640, 480), [(30, 30)] * 9, start=new.detector.changed(**start))
        return (
            recipe.detector.channels,
            recipe.freezing.norms,
            recipe.training.box_loss,
            recipe.detector.rpn_scores,
        )

    new = fitted((640, 480), [(30, 30)] * 9)
    assert (new.detector.channels, new.freezing.norms) == (128, False)
    assert settings(channels=96) == (96, True, "quality", True)
    assert settings(channels=256, conventions="torchvision") == (256, True, "sampled", False)


def test_a_trained_detector_keeps_anchors_that_suit_the_data_and_then_learns_gently():
    start = fitted((640, 480), [(30, 30)] * 9).detector
    alike = fitted((640, 480), [(36, 30)] * 9, start=start)
    unlike = fitted((640, 480), [(300, 250)] * 9, start=start)
    assert alike.detector.anchor_sizes == start.anchor_sizes
    assert alike.detector.anchor_ratios == start.anchor_ratios
    assert min(unlike.detector.anchor_sizes) > max(start.anchor_sizes)
    assert (alike.optimizer.lr, unlike.optimizer.lr) == (2e-4, 1e-3)


def test_tiles_and_windows_do_not_mix():
    assert fitted((6000, 4000), [(40, 40)] * 9).training.window is None
    with pytest.raises(ResnetkitError, match="tile=none"):
        fitted((6000, 4000), [(40, 40)] * 9, window=128)


def test_the_class_with_the_smallest_objects_decides_the_size():
    assert fitted((1600, 1200), [(600, 600)] * 8 + [(100, 100)], [0] * 8 + [1]).data.size == 384


def test_the_anchors_span_the_objects_at_the_size_that_is_used():
    widths = np.geomspace(20, 200, 200)
    # At half their size, the square roots of their areas run from 20 to 200.
    detector = fitted((1000, 1000), np.c_[widths, 4 * widths], size=500).detector
    sizes = detector.anchor_sizes
    assert (sizes[0], sizes[-1]) == pytest.approx((20, 200), rel=0.06)
    assert np.diff(np.log(sizes)) == pytest.approx([np.log(10) * 0.96 / 5] * 5, abs=0.01)
    assert detector.anchor_ratios == pytest.approx((4 / 1.3, 4, 4 * 1.3), abs=0.01)
