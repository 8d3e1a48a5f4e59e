"""Results on standard output, each flushed as it comes."""

import contextlib
import sys

from resnetkit import results
from resnetkit.cli import output
from resnetkit.cli.bars import Display
from resnetkit.core.errors import ResnetkitError


class ReaderLeft(Exception):
    """Standard output is a pipe into a program that has ended, as `head` does."""


class Printer:
    def __init__(self, display: Display, as_json: bool, ranked: bool) -> None:
        """`ranked` lists each image's best classes."""
        self.display, self.as_json, self.ranked = display, as_json, ranked
        self.out = sys.stdout  # while a command runs, `sys.stdout` is standard error
        self.out.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
        self.unreadable = 0

    def print(self, result: results.Result) -> None:
        text = (
            output.predictions(result, self.ranked)
            if isinstance(result, results.PredictResult)
            else output.as_text(result)
        )
        lines = output.as_json(result) if self.as_json else map(output.printable, text)
        if (
            self.out.isatty()
        ):  # the bar would draw over the lines, which show the progress themselves
            self.display.remove_bar()
        self._write("".join(f"{line}\n" for line in lines))
        for prediction in getattr(result, "predictions", ()):
            if prediction.error:
                self.unreadable += 1
                self.display.console.print(
                    output.printable(f"Error: {prediction.path}: {prediction.error}.")
                )

    def _write(self, text: str) -> None:
        try:
            self.out.write(text)
            self.out.flush()
        except OSError as error:
            with contextlib.suppress(OSError):
                self.out.close()  # or Python would try the same text again as it exits
            if isinstance(error, BrokenPipeError):
                raise ReaderLeft from error
            raise ResnetkitError(f"Cannot write to standard output: {error.strerror}.") from error
