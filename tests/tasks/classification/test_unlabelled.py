"""`--unlabelled`: learning from photos that only the teacher labels."""

import hashlib
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    Crash,
    as_json,
    class_folders,
    csv_rows,
    held_out,
    picture,
    refusal,
    save,
    shots,
    stop_at,
    stored_card,
    trained_on,
    weights,
)
from PIL import Image

import resnetkit

FINETUNE = {"steps": 6, "batch_size": 8, "precision": "fp32"}


@pytest.fixture(scope="module")
def pile(tmp_path_factory):
    """Photos of the three classes, in folders whose names mislead."""
    folder = tmp_path_factory.mktemp("pile")
    for seed in range(60):
        save(picture(seed % 3, 500 + seed), folder / "ab"[seed % 2] / f"{seed}.png")
    return folder


@pytest.fixture(scope="module")
def few(tmp_path_factory):
    return class_folders(tmp_path_factory.mktemp("few"), {"a": 8, "b": 8, "c": 8}, first_seed=100)


@pytest.mark.parametrize(
    "options",
    [
        {"set": {"heads_only": True}},
        {"model": "cifar-resnet8", "recipe": "modern", "steps": 40, "lr": 0.03, "batch_size": 16},
    ],
    ids=["heads", "from-scratch"],
)
def test_the_photos_outweigh_a_few_wrong_labels(tmp_path, trained, photos, pile, options):
    wrong = class_folders(tmp_path / "wrong", {"b": 2, "c": 2, "a": 2}, first_seed=100)
    settings = {"validation": 0, "teacher_share": 0} | options.get("set", {})
    options = {"model": trained.run, **options, "set": settings, "teacher": trained.run}
    student = resnetkit.train(wrong, unlabelled=pile, **options)
    assert resnetkit.eval(student.run, photos).top1 > 0.9
    assert student.label_errors is None


def test_the_heads_learn_the_teachers_scores_and_not_only_its_answers(tmp_path, trained, few):
    for seed, fraction in enumerate(np.linspace(0.2, 0.8, 80)):
        blend = Image.blend(picture(0, 700 + seed), picture(1, 800 + seed), fraction)
        save(blend, tmp_path / "blends" / f"{seed}.png")
    settings = {"heads_only": True, "validation": 0, "twins": False, "balance": 0}
    student = resnetkit.train(
        few, model=trained.run, teacher=trained.run, unlabelled="blends", set=settings
    )

    def logit_gaps(run, temperature):
        answers = resnetkit.predict(run, "blends").predictions
        scores = [{score.label: score.score for score in answer.top} for answer in answers]
        return np.log([score["a"] / score["b"] for score in scores]) * temperature

    taught = logit_gaps(trained.run, 1)
    learnt = logit_gaps(student.run, stored_card(student.run)["temperature"])
    unsure = np.abs(taught) < 2
    assert unsure.sum() > 5
    assert np.abs(learnt - taught)[unsure].mean() < 0.5


@pytest.mark.parametrize("task", ["classify", "multilabel"])
def test_the_photos_are_recorded_and_never_scored(trained, few, pile, task):
    options = {"model": trained.run, "task": task}
    unrelated = {"twins": False}  # a few of these small pictures are alike by chance
    teacher = resnetkit.train(few, **options, set=unrelated | {"heads_only": True})
    student = resnetkit.train(
        few, **options, teacher=teacher.run, unlabelled=pile, set=unrelated, **FINETUNE
    )
    scored = [row["path"] for row in csv_rows(Path(student.run, "predictions.csv"))]
    assert scored == held_out(student.run) == held_out(teacher.run)
    assert len(trained_on(student.run)) == len(trained_on(teacher.run)) + 60
    assert set(student.stages) == {"head", "network"}
    assert "trained on" in refusal("eval", student.run, pile)


def digest(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()[:10]


def test_nothing_like_a_scored_image_is_learnt(tmp_path, trained, pile):
    for split, first_seed in (("train", 100), ("val", 200)):
        for colour, name in enumerate("abc"):
            for seed in range(first_seed, first_seed + 4):
                image = picture(colour, seed, (96, 96))
                save(image, tmp_path / "data" / split / name / f"p{colour}{seed}_0.png")
    folder = Path(shutil.copytree(pile, "pile"))
    shutil.copytree("data", folder / "labelled too")
    related = [
        save(Image.open("data/val/a/p0200_0.png"), folder / "recompressed.jpg", quality=95),
        save(next(shots(Image.open("data/val/b/p1201_0.png"), 1)), folder / "another shot.png"),
        save(picture(2, 999), folder / "p2202_1.png"),
    ]
    (folder / "broken.jpg").write_bytes(b"not a photo")

    command = ["train", "data", "--model", trained.run, "--teacher", trained.run]
    result = as_json(
        *command, "--unlabelled=pile", r"--group=^(p\d+)_", "--set=heads_only=true", "--out=run"
    )
    notes = " ".join(result["notes"])
    learnt = set(trained_on("run"))
    assert learnt.isdisjoint(map(digest, related))
    assert len(learnt.intersection(map(digest, pile.glob("*/*")))) > 50  # a few are alike by chance
    assert "unreadable: unlabelled:broken.jpg" in notes
    assert result["images"] == as_json("eval", "run", "data")["images"] == 12


def test_twins_of_scored_images_are_left_out_though_a_table_names_groups(trained, pile):
    folder = Path(shutil.copytree(pile, "pile"))
    rows = ["image,label,group,split"]
    for seed in range(24):
        image, split = picture(seed % 3, 100 + seed, (96, 96)), "train" if seed < 18 else "val"
        save(image, Path(f"data/{seed}.png"))
        save(next(shots(image, 1)), folder / split / "abc"[seed % 3] / f"{seed}.png")
        rows.append(f"{seed}.png,{'abc'[seed % 3]},patient{seed // 3},{split}")
    Path("data/labels.csv").write_text("\n".join(rows))
    options = {"model": trained.run, "teacher": trained.run, "set": {"heads_only": True}}
    run = resnetkit.train("data", unlabelled=folder, **options).run
    assert resnetkit.eval(run, folder / "val").images == 6  # it would leave out any that it learnt


def test_a_sample_for_the_heads_keeps_the_users_labels(trained, few, pile):
    events = []
    resnetkit.train(
        few,
        model=trained.run,
        teacher=trained.run,
        unlabelled=pile,
        set={"heads_only": True, "validation": 0, "head_images": 30},
        progress=events.append,
    )
    (images,) = {event.total for event in events if event.stage == "features of train"}
    assert images == pytest.approx(24 + 30, abs=2)


def test_it_resumes_exactly_without_asking_again_but_not_on_other_photos(trained, few, pile):
    shutil.copytree(pile, "pile")
    options = {"model": trained.run, "teacher": trained.run, "unlabelled": "pile", **FINETUNE}
    options["set"] = {"checkpoint_steps": 2}
    with pytest.raises(Crash):
        resnetkit.train(few, **options, out="run", progress=stop_at("network", 3))
    extra = save(picture(0, 999), Path("pile/new.png"))
    assert "are not those" in refusal("train", few, "--out", "run", "--resume")
    extra.unlink()
    resnetkit.train(few, out="run", resume=True, progress=stop_at("asking the teacher", 0))
    assert weights("run") == weights(resnetkit.train(few, **options).run)


def test_mistakes_are_refused_before_a_run_starts(trained, few, pile):
    Path("empty").mkdir()
    Path("broken").mkdir()
    Path("broken/1.jpg").write_bytes(b"not a photo")
    command = ["train", few, "--model", trained.run, "--unlabelled"]
    assert "give that run as --teacher" in refusal(*command, pile)
    for folder, cause in [
        ("missing", "is no folder"),
        ("empty", "holds no images"),
        ("broken", "is readable"),
        (few, "in the labelled data too"),
    ]:
        assert cause in refusal(*command, folder, "--teacher", trained.run)
    assert not Path("runs").exists()
