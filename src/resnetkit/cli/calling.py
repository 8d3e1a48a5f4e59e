"""Calling a command's public function: its progress, its printed result and its exit status."""

import contextlib
import inspect
import os
import sys
from collections.abc import Iterable
from typing import Any

import resnetkit
from resnetkit.cli import streams, text
from resnetkit.cli.progress import ProgressDisplay
from resnetkit.cli.streams import printable
from resnetkit.core import host
from resnetkit.core.errors import Interrupted, ResnetkitError
from resnetkit.core.files import to_json
from resnetkit.results import PredictResult, Result

# Exit statuses. The last two are what a shell gives for SIGINT and SIGPIPE.
SUCCESS = 0
SOME_UNREADABLE = 1
MISTAKE = 2
STOPPED = 130
READER_LEFT = 141

DISTRIBUTED_COMMANDS = ("train", "eval", "study")  # under torchrun, their first process prints


def call(command: str, arguments: dict[str, Any], as_json: bool) -> int:
    """Call the function of that name in `resnetkit`, print its result, and return the status."""
    display = ProgressDisplay()
    ranked = command == "predict" and arguments["top"] is not None
    printer = ResultPrinter(display, as_json, ranked)
    prints = command not in DISTRIBUTED_COMMANDS or os.environ.get("RANK", "0") == "0"
    try:
        # Whatever a library prints must not end up among the results.
        with display, contextlib.redirect_stdout(sys.stderr):
            with host.importing():
                function = getattr(resnetkit, command)
            keywords = _keywords_for(
                function, arguments | {"progress": display, "stream": printer.print}
            )
            result = function(**keywords)
        if prints and "stream" not in keywords:
            printer.print(result)
    except streams.ReaderLeft:
        return READER_LEFT
    except (ResnetkitError, OSError) as error:
        lines = [printable(line) for line in str(error).split("\n")]
        print("Error:", "\n".join(lines), file=sys.stderr)
        return MISTAKE
    except KeyboardInterrupt as stop:
        if prints:
            print(_stop_message(stop, can_resume="resume" in arguments), file=sys.stderr)
        return STOPPED
    return SOME_UNREADABLE if printer.has_unreadable else SUCCESS


def _keywords_for(function: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments that were given, and that `function` takes.

    Every command has the hardware options, even one that runs no network, so that a script can
    pass them everywhere.
    """
    parameters = inspect.signature(function).parameters
    return {
        name: value for name, value in arguments.items() if value is not None and name in parameters
    }


def _stop_message(stop: KeyboardInterrupt, can_resume: bool) -> str:
    if isinstance(stop, Interrupted):
        return printable(str(stop))
    return "Stopped. Add --resume to the same command to go on." if can_resume else "Stopped."


class ResultPrinter:
    """Prints results on standard output, as text or as JSON, and flushes each as it comes."""

    def __init__(self, display: ProgressDisplay, as_json: bool, ranked: bool) -> None:
        self.display = display
        self.as_json = as_json
        self.ranked = ranked  # whether to list each image's best classes
        self.has_unreadable = False
        self.stdout = sys.stdout  # while a command runs, `sys.stdout` is standard error
        self.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]

    def print(self, result: Result) -> None:
        if self.stdout.isatty():  # the bar would draw over the lines, which show progress anyway
            self.display.remove_bar()
        streams.write_lines(self.stdout, self._lines(result))
        if isinstance(result, PredictResult):
            for prediction in result.predictions:
                if prediction.error:
                    self.has_unreadable = True
                    self.display.note(f"Error: {prediction.path}: {prediction.error}.")

    def _lines(self, result: Result) -> Iterable[str]:
        if isinstance(result, PredictResult):  # its JSON has a line for each image
            if self.as_json:
                return map(to_json, result.predictions)
            return map(printable, text.predictions(result, self.ranked))
        if self.as_json:
            return [to_json(result)]
        return map(printable, text.as_text(result))
