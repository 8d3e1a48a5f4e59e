"""A video as the frames that a player shows, decoded one at a time by PyAV."""

import contextlib
import struct
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

from resnetkit.core.errors import UnreadableImage

SUFFIXES = (
    ".mp4",
    ".m4v",
    ".mov",
    ".3gp",
    ".mkv",
    ".webm",
    ".avi",
    ".wmv",
    ".mpg",
    ".mpeg",
    ".mts",
    ".m2ts",
)
# FFmpeg goes by a file's content, and its playlist formats would open other files and URLs.
FFMPEG_OPTIONS = {
    "format_whitelist": "mov,matroska,avi,asf,mpeg,mpegvideo,mpegts",
    "protocol_whitelist": "none",
}
# These store when each frame is decoded, which with B-frames is not the order of showing them.
FORMATS_WITHOUT_SHOWING_TIMES = ("avi", "asf")
MAX_FRAMES = 200_000  # taken from one video, since the answers for all are held in memory
MAX_PIXELS = 40_000_000  # of a frame; 8K has 33 million


@dataclass(frozen=True)
class Frame:
    """One upright picture of a video."""

    number: int  # from 0
    seconds: float | None  # since the first frame
    image: Image.Image


def is_video(name: str) -> bool:
    """Return whether a file's name has the suffix of a video."""
    return name.lower().endswith(SUFFIXES)


class Video:
    """Every `every`-th frame of a file.

    Iterating raises `UnreadableImage` at the first fault, after the frames before it.
    """

    def __init__(self, path: Path, every: int) -> None:
        self.path = path
        self.every = every
        self.listed = 0  # how many frames the header says there are, if it does
        self.decoded = 0  # how many have been decoded so far

    def __iter__(self) -> Iterator[Frame]:
        with self._opened() as container:
            stream = container.streams.best("video")
            codec = stream.codec_context
            self.listed = stream.frames
            self._check_limits(self.listed, codec.width * codec.height)
            codec.options = {"max_pixels": str(MAX_PIXELS)}  # the size may change along the way
            start_time = None
            for number, (frame, time) in enumerate(_timed_frames(container, stream)):
                self.decoded = number + 1
                width = _shown_width(frame.width, stream)
                self._check_limits(self.decoded, max(width, frame.width) * frame.height)
                if number == 0:
                    is_mirrored = _is_mirrored(frame)
                if start_time is None:
                    start_time = time
                if number % self.every == 0:
                    seconds = None if time is None else round(time - (start_time or 0), 3)
                    yield Frame(number, seconds, _as_played(frame, width, is_mirrored))
            if not self.decoded:
                raise self._unreadable("it has no frames")

    def _check_limits(self, frames: int, pixels: int) -> None:
        max_frames = MAX_FRAMES * self.every
        if frames > max_frames:
            raise self._unreadable(
                f"it has over {max_frames:,} frames. Take fewer of them with --every"
            )
        if pixels > MAX_PIXELS:
            raise self._unreadable(f"its frames are over the limit of {MAX_PIXELS:,} pixels")

    @contextlib.contextmanager
    def _opened(self) -> Iterator[Any]:
        """Give PyAV's container. FFmpeg's errors in the block become `UnreadableImage`."""
        import av  # an optional extra

        try:
            with (
                self.path.open("rb") as file,
                av.open(file, "r", options=FFMPEG_OPTIONS) as container,
            ):
                if not container.streams.video:
                    raise self._unreadable("it has no video stream")
                if any(stream.codec_context is None for stream in container.streams.video):
                    raise self._unreadable("its codec is not one that FFmpeg decodes")
                yield container
        except (av.FFmpegError, OSError) as error:
            if self.decoded:
                fault = f"it is damaged after frame {self.decoded - 1}"
            else:
                fault = "it is not a readable video"
            raise self._unreadable(f"{fault} ({error.strerror})") from error

    def _unreadable(self, reason: str) -> UnreadableImage:
        return UnreadableImage(str(self.path), reason)


def _timed_frames(container: Any, stream: Any) -> Iterator[tuple[Any, float | None]]:
    """Yield PyAV's frames in the order of showing them, each with its time in seconds."""
    if container.format.name not in FORMATS_WITHOUT_SHOWING_TIMES:
        for frame in container.decode(stream):
            yield frame, frame.time
        return
    packet_times: deque[float] = deque()  # the frames take these in turn
    for packet in container.demux(stream):
        if packet.size and packet.dts is not None:
            packet_times.append(float(packet.dts * stream.time_base))
        for frame in packet.decode():
            yield frame, packet_times.popleft() if packet_times else None


def _shown_width(width: int, stream: Any) -> int:
    """Return the width of a frame once its pixels are square."""
    return max(1, round(width * (stream.sample_aspect_ratio or 1)))


def _is_mirrored(frame: Any) -> bool:
    """Return whether the frame's display matrix has a reflection, which its `rotation` omits."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return False
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
    return a * d < b * c


def _as_played(frame: Any, width: int, is_mirrored: bool) -> Image.Image:
    image = frame.to_image()
    if width != image.width:
        image = image.resize((width, image.height), Image.Resampling.BICUBIC)
    if is_mirrored:  # the rotation is that of the x axis, so the reflection is of the other
        image = image.transpose(Image.Transpose.FLIP_TOP_BOTTOM)
    return image.rotate(frame.rotation, expand=True)
