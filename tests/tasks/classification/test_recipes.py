"""The paper's recipe: its settings, schedule, sampling and augmentation."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import TINY, Crash, class_folders, history, recipe_for, refusal, stop_at
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import resnetkit
from resnetkit.data.sampling import Sampler
from resnetkit.data.transforms import augment
from resnetkit.results import Metric
from resnetkit.tasks.classification import recipes
from resnetkit.training.schedules import WARMUP_ENDS, Schedule


def paper(model, **settings):
    return recipe_for("paper", model, **settings)


def rates(recipe, steps, events=()):
    return [
        recipe.optimizer.lr * Schedule(recipe.schedule).factor(step, list(events)) for step in steps
    ]


def test_the_settings_of_section_4_2():
    recipe = paper("cifar-resnet20")
    papers = {"steps": 64_000, "batch_size": 128, "momentum": 0.9, "weight_decay": 1e-4}
    papers |= {"augment": "shift", "shift": 4, "padding": "zeros", "mirror": "random"}
    assert papers.items() <= recipe.flat().items()
    assert rates(recipe, [0, 31_999, 32_000, 47_999, 48_000, 63_999]) == pytest.approx(
        [0.1, 0.1, 0.01, 0.01, 1e-3, 1e-3]
    )


def test_steps_rescale_the_whole_schedule():
    assert rates(paper("cifar-resnet20", steps=4000), [1999, 2000, 2999, 3000]) == pytest.approx(
        [0.1, 0.01, 0.01, 1e-3]
    )


def test_110_layers_warm_up_until_the_error_is_under_80_percent():
    recipe = paper("cifar-resnet110")
    assert rates(paper("cifar-resnet56"), [0]) + rates(recipe, [0]) == pytest.approx([0.1, 0.01])
    events = [
        Schedule(recipe.schedule).event([Metric("network", 400, 1, 1, 0.01, 2, error)])
        for error in (0.81, 0.79)
    ]
    assert events == [None, WARMUP_ENDS]
    assert rates(recipe, [400, 32_000], [WARMUP_ENDS]) == pytest.approx([0.1, 0.01])


def test_the_rate_at_each_boundary_across_a_resume(photos):
    settings = {"warmup_until_error": 0.99, "checkpoint_steps": 4}
    options = {**TINY, "steps": 16, "batch_size": 8, "out": "run", "set": settings, "resume": True}
    for step in (5, 9):
        with pytest.raises(Crash):
            resnetkit.train(photos, **options, progress=stop_at("network", step))
    resnetkit.train(photos, **options)
    assert [line["lr"] for line in history("run")] == pytest.approx(
        [0.01] + [0.1] * 7 + [0.01] * 4 + [0.001] * 4
    )


def test_the_per_pixel_mean_is_the_training_splits(tmp_path):
    class_folders(tmp_path / "data/train", {"a": 3, "b": 3})
    class_folders(tmp_path / "data/test", {"a": 3, "b": 3}, first_seed=10)
    images = [
        Image.open(path).resize((32, 32), Image.Resampling.BILINEAR)
        for path in tmp_path.glob("data/train/*/*")
    ]
    model = resnetkit.load(resnetkit.train("data", **TINY, steps=1).run)
    np.testing.assert_allclose(model.mean_image, np.mean(images, 0) / 255, atol=1e-6)


@given(st.integers(0, 8), st.integers(0, 8), st.booleans(), st.booleans())
def test_a_shift_is_a_crop_of_the_padded_image(top, left, mirrored, reflect):
    images = torch.arange(1.0, 1 + 3 * 32 * 32).view(1, 3, 32, 32)
    crop = F.pad(images, (4,) * 4, "reflect" if reflect else "constant")[
        ..., top : top + 32, left : left + 32
    ]
    chances = (torch.tensor([[top, left]]) + 0.5) / 9
    assert torch.equal(
        augment.shift(images, chances, torch.tensor([mirrored]), 4, reflect),
        crop.flip(3) if mirrored else crop,
    )


@given(st.integers(6, 70), st.integers(6, 70), st.integers(1, 3))
def test_batches_are_full_and_an_epoch_has_every_image_once(images, batch_size, processes):
    samplers = [
        Sampler(images, batch_size, 0, "random", rank, processes) for rank in range(processes)
    ]
    steps = -(-2 * images // batch_size)
    stream = np.concatenate(
        [sampler.draw(step).indices for step in range(steps) for sampler in samplers]
    )
    assert len(stream) == steps * batch_size
    assert sorted(stream[:images]) == sorted(stream[images : 2 * images]) == list(range(images))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--set", "weight_decy=1"], "Did you mean 'weight_decay'"),
        (["--set", "momentum=2"], "'momentum' cannot be"),
        (["--set", "momentum"], "KEY=VALUE"),
        (["--lr", "nan"], "'lr' cannot be"),
        (["--steps", "5", "--epochs", "1"], "not both"),
        (["--recipe", "papre"], "Did you mean 'paper'"),
        (["--precision", "fp8"], "fp32, bf16"),
        (["--device", "cuda:99"], "no device"),
    ],
)
def test_a_wrong_setting_is_refused(photos, options, cause):
    assert cause in refusal("train", photos, *options)


@pytest.mark.parametrize(
    ("settings", "network"),
    [
        ({}, "fast-64-128-256"),
        ({"epochs": 9}, "fast-64-128-256"),
        ({"epochs": 10}, "fast-64-256-256"),
        ({"steps": 2000}, "fast-64-256-256"),
        ({"steps": 2000, "batch_size": 50}, "fast-64-128-256"),
    ],
)
def test_a_long_fast_run_takes_the_wider_network(settings, network):
    assert recipes.default_network("fast", settings, 50_000, True) == network
