"""When a fine-tune goes on from its heads to tune the network."""

import json
from pathlib import Path

import numpy as np
import pytest
from helpers import Crash, class_folders, history, recipe_for, refusal, stop_at, text_of, weights

import resnetkit
from resnetkit.tasks.classification import selection

TRIAL = {"error_to_tune": 0.08, "twins": False, "mirror": "none"}


def default_recipe(model="resnet50_clip", images=1500, side=300, **settings):
    return recipe_for("finetune", model, images, side, **settings)


@pytest.mark.parametrize("settings", [{}, {"seed": 1}, {"size": 320}, {"mirror": "none"}])
def test_photos_get_a_trial_by_default(settings):
    head = default_recipe(**settings).head
    assert head.error_to_tune > 0 and not head.only


@pytest.mark.parametrize(
    "settings",
    [
        {"epochs": 1},
        {"steps": 5},
        {"minutes": 2},
        {"lr": 1e-4},
        {"batch_size": 8},
        {"frozen_stages": 3},
        {"teacher": "run"},
        {"mixup": 0.2},
        {"weight_decay": 0},
        {"heads_only": False},
        {"side": 48},  # tiny images, for which every stage is tuned
    ],
)
def test_tuning_that_is_asked_for_or_covers_every_stage_gets_no_trial(settings):
    head = default_recipe(**settings).head
    assert (head.error_to_tune, head.only) == (0, False)


def test_only_few_images_a_class_are_fitted_on_clips_embeddings():
    assert default_recipe(classes=81).head.projection
    assert not default_recipe(classes=6).head.projection


def test_more_images_or_weaker_features_are_tuned_from_a_smaller_error():
    errors = [default_recipe(images=images).head.error_to_tune for images in (20, 1500, 20_000)]
    assert 1 == errors[0] > errors[1] > errors[2] > 0
    assert default_recipe("resnet18").head.error_to_tune < errors[1]


def test_heads_that_make_few_mistakes_are_not_tuned(tmp_path, trained):
    data = class_folders(tmp_path / "data", {"a": 20, "b": 20, "c": 20}, first_seed=100)
    result = resnetkit.train(data, model=trained.run, set=TRIAL)
    assert (result.steps, result.stage, result.stages) == (0, "head", {"head": 1})
    assert any("--set heads_only=false tunes anyway" in note for note in result.notes)
    layer = "stages.conv4.0.layers.0.conv.weight"
    assert weights(result.run)[layer] == weights(trained.run)[layer]


def test_minutes_cannot_be_planned_around_a_trial(photos, trained):
    flags = ["--model", trained.run, "--minutes", 1, "--set", "error_to_tune=0.1"]
    assert "no tuning for --minutes" in refusal("train", photos, *flags)


@pytest.fixture
def confusing_photos(tmp_path):
    """Photos in four classes, of which two cannot be told apart."""
    class_folders(tmp_path / "data", {"a": 40, "b": 40, "c": 40}, first_seed=100)
    return class_folders(tmp_path / "data", {"like-a": 40}, first_seed=200)


@pytest.mark.parametrize("validation", [0.2, 0])
def test_heads_that_make_many_mistakes_are_tuned(confusing_photos, trained, validation):
    settings = TRIAL | {"validation": validation}
    result = resnetkit.train(confusing_photos, model=trained.run, steps=3, set=settings)
    assert result.steps == 3
    assert any("--set heads_only=true skips it" in note for note in result.notes)


def test_a_run_that_is_not_tuned_says_what_would_help(confusing_photos, trained):
    result = resnetkit.train(confusing_photos, model=trained.run, set={"heads_only": True})
    assert "Only the heads were fitted" in text_of(result.report)


def test_a_run_with_a_trial_resumes_exactly(confusing_photos, trained):
    options = {"model": trained.run, "steps": 4, "set": TRIAL | {"checkpoint_steps": 2}}
    unbroken = resnetkit.train(confusing_photos, **options)
    for stop in [("features of val", 0), ("network", 3)]:
        with pytest.raises(Crash):
            resnetkit.train(
                confusing_photos, **options, out="run", resume=True, progress=stop_at(*stop)
            )
    resnetkit.train(confusing_photos, out="run", resume=True)
    assert weights("run") == weights(unbroken.run)
    assert history("run") == history(unbroken.run)


def test_a_run_that_has_begun_to_tune_does_not_decide_again(confusing_photos, trained, monkeypatch):
    options = {"model": trained.run, "steps": 4, "set": TRIAL | {"checkpoint_steps": 2}}
    with pytest.raises(Crash):
        resnetkit.train(confusing_photos, **options, out="run", progress=stop_at("network", 3))
    monkeypatch.setattr(selection, "trial_error", lambda *arguments: 0.0)
    assert resnetkit.train(confusing_photos, out="run", resume=True).steps == 4


def test_a_run_that_was_stored_without_a_trial_is_still_tuned(tmp_path, trained):
    data = class_folders(tmp_path / "data", {"a": 20, "b": 20, "c": 20}, first_seed=100)
    with pytest.raises(Crash):
        resnetkit.train(
            data, model=trained.run, steps=2, set=TRIAL, out="run", progress=stop_at("head", 0)
        )
    stored = json.loads(text_of("run/recipe.json"))
    del stored["error_to_tune"], stored["head_projection"]
    Path("run/recipe.json").write_text(json.dumps(stored))
    assert resnetkit.train(data, out="run", resume=True).steps == 2


def test_images_are_not_scored_by_a_tuning_that_only_they_called_for(
    confusing_photos, trained, monkeypatch
):
    """The tuned network is made perfect, and only all the images together pass the trial."""
    select = selection.select

    def trial_error(frozen, context, mask=None):
        return 1.0 if mask is None or mask.all() else 0.0

    def select_with_perfect_tuning(stages, context, mask=None):
        tuned = stages.candidates[-1].unseen
        tuned.logits[:] = np.eye(4)[tuned.split.labels][:, None]
        return select(stages, context, mask)

    monkeypatch.setattr(selection, "trial_error", trial_error)
    monkeypatch.setattr(selection, "select", select_with_perfect_tuning)
    result = resnetkit.train(confusing_photos, model=trained.run, steps=1, lr=1e-9, set=TRIAL)
    assert (result.stage, result.stages["network"]) == ("network", 1)
    assert result.top1 < 0.95
