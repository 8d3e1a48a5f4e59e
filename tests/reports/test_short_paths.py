"""Hiding the user's folders."""

import pytest

from resnetkit.core.short_paths import ShortPaths


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        (
            "Training /home/ada/m.safetensors on '/mnt/photos'.",
            "Training m.safetensors on 'photos'.",
        ),
        (r"C:\Users\ada\m.onnx and (\\server\share\n.onnx)", "m.onnx and (n.onnx)"),
        (
            "/home/ada/old is better than runs/new (p = 0.01).",
            "old is better than runs/new (p = 0.01).",
        ),
        ("Layout: /home/ada/photos/ has 3", "Layout: photos/ has 3"),
        (
            "timm/resnet18, 3 / 4 and https://example.org/a/b",
            "timm/resnet18, 3 / 4 and https://example.org/a/b",
        ),
    ],
)
def test_a_sentence_keeps_all_but_the_folders_of_absolute_paths(text, shown):
    assert ShortPaths().text(text) == shown


def test_folders_with_spaces_go_if_they_are_known_or_on_the_disk(tmp_path):
    (tmp_path / "Ada Lovelace/my photos").mkdir(parents=True)
    assert (
        ShortPaths().text(f"See {tmp_path}/Ada Lovelace/my photos/a.jpg or b/c.jpg")
        == "See a.jpg or b/c.jpg"
    )
    known = r"C:\Users\Ada Lovelace\run"
    assert ShortPaths([known]).text(f"{known} is better.") == "run is better."


def test_paths_that_end_alike_stay_distinct():
    paths = ["/home/ada/x/run", "/home/ada/y/run", "run", "/home/ada/x/run-2"]
    assert list(map(ShortPaths(paths).path, paths)) == ["x/run", "y/run", "run", "run-2"]
