"""`predict` on videos."""

from fractions import Fraction
from pathlib import Path
from unittest import mock

import av
import numpy as np
import pytest
from box_helpers import opened, scene
from helpers import FIXTURES, as_json, csv_rows, picture, refusal, resnet, save
from PIL import Image

import resnetkit
from resnetkit.core import extras
from resnetkit.data import video

DETECTOR = FIXTURES / "detector-1.onnx"
FRAMES = [scene(1000 + number)[0] for number in range(7)]


def filmed(name, images, codec="png", encoding=None, **options):
    """Write a video of five frames a second, and return its name. PNG loses nothing."""
    with av.open(name, "w", options=options) as container:
        stream = container.add_stream(codec, rate=5, width=images[0].width, height=images[0].height)
        stream.codec_context.pix_fmt = "rgb24" if codec == "png" else "yuv420p"
        for setting, value in (encoding or {}).items():
            setattr(stream.codec_context, setting, value)
        for image in images:
            container.mux(stream.encode(av.VideoFrame.from_image(image)))
        container.mux(stream.encode())
    return name


def mark_a_quarter_turn(name):
    """Set a clockwise quarter turn, as a phone that is held upright does."""
    set_matrix(name, 0, 1, -1, 0)


def set_matrix(name, a, b, c, d):
    """Set the track's matrix, which shows the pixel (x, y) at (ax + cy, bx + dy)."""
    content = bytearray(Path(name).read_bytes())
    matrix_start = content.rindex(b"tkhd") + 44
    unit = 1 << 16  # 1.0 in fixed point
    content[matrix_start : matrix_start + 20] = (
        (unit * np.array([a, b, 0, c, d])).astype(">i4").tobytes()
    )
    Path(name).write_bytes(content)


def test_frames_give_what_the_same_pictures_give_in_order_among_images(tmp_path):
    files = [save(image, tmp_path / f"{number}.png") for number, image in enumerate(FRAMES)]
    expected = [line["objects"] for line in as_json("predict", DETECTOR, *files)]
    lines = as_json("predict", DETECTOR, files[3], filmed("clip.mov", FRAMES), files[1])
    assert [line["objects"] for line in lines] == [expected[3], *expected, expected[1]]
    assert [line["frame"] for line in lines] == [None, *range(7), None]

    mark_a_quarter_turn(filmed("upright.mov", [FRAMES[2].transpose(Image.Transpose.ROTATE_90)]))
    assert expected[2]
    assert as_json("predict", DETECTOR, "upright.mov")[0]["objects"] == expected[2]


@pytest.mark.parametrize(
    ("matrix", "shown"),
    [
        ((-1, 0, 0, 1), lambda stored: stored[:, ::-1]),
        ((1, 0, 0, -1), lambda stored: stored[::-1]),
        ((-1, 0, 0, -1), lambda stored: stored[::-1, ::-1]),
        ((0, 1, 1, 0), lambda stored: stored.swapaxes(0, 1)),
        ((0, -1, -1, 0), lambda stored: stored.swapaxes(0, 1)[::-1, ::-1]),
    ],
    ids=["mirrored", "flipped", "half a turn", "transposed", "transverse"],
)
def test_each_display_matrix_is_followed(matrix, shown):
    set_matrix(filmed("clip.mov", FRAMES[:2]), *matrix)
    frames = [np.asarray(frame.image) for frame in video.Video(Path("clip.mov"), every=1)]
    assert np.array_equal(frames, [shown(np.asarray(image)) for image in FRAMES[:2]])


@pytest.mark.parametrize("name", ["clip.mp4", "clip.mkv", "clip.avi"])
def test_pixels_that_are_not_square_are_stretched(name):
    squeezed = [image.resize((40, 64)) for image in FRAMES]
    filmed(name, squeezed, "mpeg4", {"sample_aspect_ratio": Fraction(2)})
    assert {frame.image.size for frame in video.Video(Path(name), every=1)} == {(80, 64)}


@pytest.mark.parametrize("name", ["clip.avi", "clip.mp4"])
@pytest.mark.parametrize("codec", ["mpeg4", "libx264"])
def test_seconds_are_in_order_with_b_frames(name, codec):
    fading = [FRAMES[0].point(lambda level, step=step: level + step) for step in range(12)]
    filmed(name, fading, codec, {"max_b_frames": 2})
    seconds = [line["seconds"] for line in as_json("predict", DETECTOR, name)]
    assert seconds == pytest.approx(np.arange(12) / 5)


def test_a_tag_that_is_not_utf8_does_not_matter():
    clip = Path(filmed("clip.avi", FRAMES, "mpeg4"))
    assert b"Lavf" in clip.read_bytes()  # the encoder's name
    clip.write_bytes(clip.read_bytes().replace(b"Lavf", "Café".encode("latin-1")))
    assert len(list(video.Video(clip, every=1))) == len(FRAMES)


def test_every_third_frame_goes_to_each_output():
    options = ["--every", 3, "--csv", "all.csv", "--draw", "drawn", "--dataset", "draft"]
    result = resnet("predict", DETECTOR, filmed("clip.mp4", FRAMES, codec="mpeg4"), *options)
    assert "clip.mp4, frame 6: " in result.stdout
    times = {(row["frame"], row["seconds"]) for row in csv_rows("all.csv")}
    assert times == {("0", "0.0"), ("3", "0.6"), ("6", "1.2")}
    stems = ["clip-000000", "clip-000003", "clip-000006"]
    drawings = sorted(path.name for path in Path("drawn").iterdir())
    assert drawings == [f"1-{stem}.jpeg" for stem in stems]
    assert list(opened(Path("draft"))[0]["all"]) == stems


def test_a_classifier_labels_frames(trained):
    clip = filmed("clip.mov", [picture(colour, 0) for colour in (2, 0, 1)])
    lines = as_json("predict", trained.run, clip, "--maps", "maps")
    assert [line["label"] for line in lines] == ["c", "a", "b"]
    assert len(list(Path("maps").iterdir())) == 3


def test_frames_are_decoded_as_they_are_needed():
    clip = filmed("clip.mov", FRAMES)
    decoded = []  # how many frames there were at each report of progress
    with mock.patch.object(video, "Frame", wraps=video.Frame) as spy:
        resnetkit.predict(DETECTOR, clip, progress=lambda event: decoded.append(spy.call_count))
    assert decoded[0] < decoded[-1] == len(FRAMES)


def test_a_damaged_video_gives_its_good_frames_and_then_an_error():
    content = Path(filmed("clip.mov", FRAMES, movflags="faststart")).read_bytes()
    Path("cut.mov").write_bytes(content[: len(content) * 2 // 3])
    Path("text.mp4").write_text("ffconcat version 1.0\nfile clip.mov\n")
    *good, cut, text = resnetkit.predict(DETECTOR, ["cut.mov", "text.mp4"]).predictions
    assert [prediction.frame for prediction in good] == [0, 1, 2, 3]
    assert "damaged after frame 3" in cut.error
    assert "not a readable video" in text.error


def test_limits_and_mistakes(monkeypatch):
    clip = filmed("clip.mov", FRAMES)
    monkeypatch.setattr(video, "MAX_FRAMES", 4)
    (refused,) = resnetkit.predict(DETECTOR, clip).predictions
    assert "--every" in refused.error
    assert len(as_json("predict", DETECTOR, clip, "--every", 2)) == 4
    monkeypatch.setattr(video, "MAX_PIXELS", 5000)
    assert "5,000 pixels" in resnetkit.predict(DETECTOR, clip, every=2).predictions[0].error
    assert "1 or more" in refusal("predict", DETECTOR, clip, "--every", 0)
    assert "--dataset" in refusal("predict", DETECTOR, clip, "--coco", "results.json")
    assert "its own path" in refusal("predict", DETECTOR, ".")
    save(FRAMES[0], Path("frame.png"))
    assert "No image is skipped" in resnetkit.predict(DETECTOR, "frame.png", every=2).notes[0]
    monkeypatch.setitem(extras.MODULES, "video", ("absent",))
    with pytest.raises(resnetkit.ResnetkitError, match="video extra"):
        resnetkit.predict(DETECTOR, clip)
