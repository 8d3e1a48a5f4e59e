"""A video as its upright frames, decoded one at a time by PyAV."""

import contextlib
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
            for number, frame in enumerate(container.decode(stream)):
                self.decoded = number + 1
                self._check_limits(self.decoded, frame.width * frame.height)
                if start_time is None:
                    start_time = frame.time
                if number % self.every == 0:
                    seconds = None if frame.time is None else round(frame.time - start_time, 3)
                    image = frame.to_image().rotate(frame.rotation, expand=True)
                    yield Frame(number, seconds, image)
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
                av.open(file, "r", options=FFMPEG_OPTIONS, metadata_errors="ignore") as container,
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
