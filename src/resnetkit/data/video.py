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
OPTIONS = {
    "format_whitelist": "mov,matroska,avi,asf,mpeg,mpegvideo,mpegts",
    "protocol_whitelist": "none",
}
MAX_FRAMES = (
    200_000  # that are taken from one video. The answers for all of them are held in memory.
)
MAX_PIXELS = 40_000_000  # of a frame. 8K has 33 million.


@dataclass(frozen=True)
class Frame:
    number: int  # from 0
    seconds: float | None  # since the first frame
    image: Image.Image


def is_video(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


class Video:
    """Every `every`-th frame. Iterating raises `UnreadableImage` at the first fault, after the frames before it."""

    def __init__(self, path: Path, every: int) -> None:
        self.path, self.every = path, every
        self.listed = 0  # how many frames the header says there are, if it does
        self.decoded = 0

    def __iter__(self) -> Iterator[Frame]:
        with self._opened() as container:
            if not container.streams.video:
                raise self._fault("it has no video stream")
            stream, start = container.streams.best("video"), None
            self.listed = stream.frames
            self._check(self.listed, stream.codec_context.width * stream.codec_context.height)
            stream.codec_context.options = {
                "max_pixels": str(MAX_PIXELS)
            }  # the size may change along the way
            for frame in container.decode(stream):
                number, self.decoded = self.decoded, self.decoded + 1
                self._check(self.decoded, frame.width * frame.height)
                start = frame.time if start is None else start
                if number % self.every == 0:
                    seconds = None if frame.time is None else round(frame.time - start, 3)
                    yield Frame(
                        number, seconds, frame.to_image().rotate(frame.rotation, expand=True)
                    )
            if not self.decoded:
                raise self._fault("it has no frames")

    def _check(self, frames: int, pixels: int) -> None:
        if frames > MAX_FRAMES * self.every:
            raise self._fault(
                f"it has over {MAX_FRAMES * self.every:,} frames. Take fewer of them with --every"
            )
        if pixels > MAX_PIXELS:
            raise self._fault(f"its frames are over the limit of {MAX_PIXELS:,} pixels")

    @contextlib.contextmanager
    def _opened(self) -> Iterator[Any]:
        import av

        try:
            with (
                self.path.open("rb") as file,
                av.open(file, "r", options=OPTIONS, metadata_errors="ignore") as opened,
            ):
                if any(stream.codec_context is None for stream in opened.streams.video):
                    raise self._fault("its codec is not one that FFmpeg decodes")
                yield opened
        except (av.FFmpegError, OSError) as error:
            where = (
                f"it is damaged after frame {self.decoded - 1}"
                if self.decoded
                else "it is not a readable video"
            )
            raise self._fault(f"{where} ({error.strerror})") from error

    def _fault(self, reason: str) -> UnreadableImage:
        return UnreadableImage(str(self.path), reason)
