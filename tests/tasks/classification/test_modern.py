"""The parts of the recipe `modern`, and distillation."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import (
    Crash,
    class_folders,
    history,
    on_cpu,
    picture,
    recipe_for,
    refusal,
    stop_at,
    weights,
)
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision.transforms import InterpolationMode, TrivialAugmentWide
from torchvision.transforms.autoaugment import _apply_op

import resnetkit
from resnetkit.config.card import Preprocessing
from resnetkit.data.transforms import augment
from resnetkit.data.transforms.normalize import Normalize
from resnetkit.tasks.classification import losses
from resnetkit.tasks.classification.batches import mix
from resnetkit.tasks.classification.engine import Engine
from resnetkit.tasks.classification.scratch import initial_network
from resnetkit.tasks.classification.teacher import Teacher
from resnetkit.tasks.predictor import TorchModel
from resnetkit.training import optimizers
from resnetkit.training.schedules import Schedule
from resnetkit.weights import loading

MODERN = {"model": "cifar-resnet8", "recipe": "modern", "batch_size": 16}


def modern(model="cifar-resnet8", **settings):
    return recipe_for("modern", model, **settings)


def test_the_rate_warms_up_and_falls_by_a_cosine():
    factors = [
        Schedule(modern(steps=1000).schedule).factor(step, []) for step in (0, 20, 265, 510, 999)
    ]
    assert factors == pytest.approx([1 / 21, 1, (1 + math.sqrt(0.5)) / 2, 0.5, 0], abs=1e-4)


@pytest.mark.parametrize("level", [0, 10, 30])
def test_trivial_augment_equals_torchvisions(level):
    image = picture(0, 0, (64, 64))
    space = TrivialAugmentWide()._augmentation_space(augment.LEVELS)
    assert len(space) == len(augment.OPERATIONS)
    for number, (name, (strengths, _)) in enumerate(space.items()):
        strength = float(strengths[level]) if strengths.ndim else 0
        expected = np.asarray(
            _apply_op(image, name, strength, InterpolationMode.NEAREST, None), dtype=int
        )
        actual = augment.trivial_augment(
            np.asarray(image), [(number + 0.5) / len(space), (level + 0.5) / 31, 0.9]
        )
        # Nearest neighbours tie on a few pixels.
        assert (np.abs(actual - expected) > 1).mean() < 0.02, name


def test_erasing_blanks_one_box_in_its_share_of_the_images():
    masks = augment.erasing_mask(
        torch.rand(2000, 5, generator=torch.Generator().manual_seed(0)), 0.25, 64
    )[:, 0]
    areas = masks.float().mean((1, 2))
    assert (areas > 0).float().mean() == pytest.approx(0.25, abs=0.03)
    assert 0.015 < areas[areas > 0].min() < 0.03 < 0.3 < areas.max() < 0.35
    assert torch.equal(masks.sum((1, 2)), masks.any(1).sum(1) * masks.any(2).sum(1))


@given(st.integers(0, 1000), st.sampled_from([{}, {"mixup": 0}, {"cutmix": 0}]))
def test_each_target_is_the_share_of_the_pixels(step, settings):
    # An image's class is its one lit channel.
    inputs = torch.eye(3)[:, :, None, None].expand(3, 3, 16, 16)
    batch, augmentation = (inputs, torch.arange(3), torch.ones(3)), modern(**settings).augmentation
    mixed, labels, _, targets = mix(batch, losses.CrossEntropy(), 3, augmentation, 0, step)
    torch.testing.assert_close(targets, mixed.mean((2, 3)))
    assert torch.equal(targets[range(3), labels], targets.amax(1))


def test_an_unreadable_image_lends_no_label_to_its_neighbour():
    batch = torch.zeros(2, 3, 4, 4), torch.arange(2), torch.tensor([1.0, 0.0])
    augmentation = modern(mixup=50, cutmix=0).augmentation
    *_, targets = mix(batch, losses.CrossEntropy(), 2, augmentation, 0, 0)
    assert targets.tolist() == [[1, 0], [1, 0]]


@pytest.mark.parametrize("model", ["cifar-resnet14", "cifar-preact14"])
def test_blocks_start_as_their_shortcuts_and_skip_whole_images(model):
    x = torch.rand(400, 16, 4, 4)
    assert torch.equal(initial_network(modern(model), 2).stages[0](x), x)
    block = initial_network(modern(model, zero_last_norm=False), 2).stages[0][1]
    whole, block.drop = block.branch(x), 0.25
    torch.manual_seed(0)
    dropped = block.branch(x)
    survives = dropped.flatten(1).any(1)
    assert survives.float().mean() == pytest.approx(0.75, abs=0.06)
    torch.testing.assert_close(dropped[survives], whole[survives] / 0.75)


def test_a_plain_network_does_not_start_silent():
    assert initial_network(modern("cifar-plain8"), 2).features(torch.rand(2, 3, 8, 8)).any()


def test_norms_do_not_decay():
    recipe = modern(zero_last_norm=False)
    network = initial_network(recipe, 2)
    before = [parameter.detach().clone() for parameter in network.parameters()]
    for parameter in network.parameters():
        parameter.grad = torch.zeros_like(parameter)
    optimizers.build(network, recipe.optimizer, 128, on_cpu())[0].step()
    assert all(
        torch.equal(old, new) == (new.ndim == 1)
        for old, new in zip(before, network.parameters(), strict=True)
    )


def test_the_model_is_the_average_of_the_weights(tmp_path):
    data = class_folders(tmp_path / "data", {"a": 6, "b": 6})
    constant = {"schedule": "cuts", "cuts": "", "warmup": 0}

    def trained(steps, averaging):
        run = resnetkit.train(
            data, **MODERN, steps=steps, set={**constant, "averaging": averaging}
        ).run
        return torch.tensor(weights(run)["head.fc.weight"])

    first, second, third = (trained(steps, 0) for steps in (1, 2, 3))
    torch.testing.assert_close(trained(3, 2 / 3), first / 4 + second / 4 + third / 2)


@pytest.mark.parametrize("augment", ["shift", "crop"])
def test_it_learns_and_resumes_exactly(photos, augment):
    options = {
        **MODERN,
        "steps": 30,
        "set": {"augment": augment, "averaging": 0.1, "stochastic_depth": 0.2, "size": 16},
    }
    options["set"] |= {"checkpoint_steps": 10, "evaluations": 2}
    assert resnetkit.train(photos, **options, out="whole").top1 > 0.9
    with pytest.raises(Crash):
        resnetkit.train(photos, **options, out="broken", progress=stop_at("network", 15))
    torch.manual_seed(123)
    resnetkit.train(photos, **options, out="broken", resume=True)
    assert torch.equal(torch.get_rng_state(), torch.manual_seed(123).get_state())
    assert (weights("broken"), history("broken")) == (weights("whole"), history("whole"))


def test_the_distillation_loss_is_hintons():
    student, taught = torch.randn(2, 4, 5, generator=torch.Generator().manual_seed(0))
    target = (taught / 3).softmax(1)
    torch.testing.assert_close(
        losses.CrossEntropy().divergence(student, taught, 3),
        9 * (target * (target.log() - (student / 3).log_softmax(1))).sum(1),
    )
    cross = F.binary_cross_entropy_with_logits(student, taught.sigmoid(), reduction="none")
    entropy = F.binary_cross_entropy_with_logits(taught, taught.sigmoid(), reduction="none")
    torch.testing.assert_close(
        losses.BinaryCrossEntropy().divergence(student, taught, 1), (cross - entropy).sum(1)
    )


def test_the_teacher_sees_the_students_image_in_its_own_scale(trained):
    image = picture(1, 500).resize((32, 32), Image.Resampling.BILINEAR)
    model = loading.load(trained.run, None)
    engine = Engine(model, on_cpu())
    student, pixels = Normalize(Preprocessing(size=32)), torch.from_numpy(np.array([image]))
    expected = torch.from_numpy(engine.logits(pixels.numpy())) / engine.card.temperature
    teacher = Teacher(trained.run, TorchModel(model, on_cpu()), "classify", on_cpu())
    assert teacher.columns(["c", "a"]) == [2, 0]
    torch.testing.assert_close(
        teacher.logits(student(pixels), student), expected, atol=1e-3, rtol=1e-4
    )


def test_a_student_learns_from_the_teacher_and_not_from_the_labels(tmp_path, photos, trained):
    mislabelled = class_folders(tmp_path / "data", {"b": 12, "c": 12, "a": 12}, first_seed=100)
    student = resnetkit.train(
        mislabelled, **MODERN, teacher=trained.run, steps=40, lr=0.02, set={"size": 24}
    )
    assert resnetkit.eval(student.run, photos).top1 > 0.9


def test_a_teacher_that_lacks_a_class_is_refused_before_a_run_starts(tmp_path, trained):
    data = class_folders(tmp_path / "data", {"a": 3, "z": 3})
    assert "does not know 'z'" in refusal(
        "train", data, "--recipe", "modern", "--teacher", trained.run, "--out", "run"
    )
    assert not (tmp_path / "run").exists()
