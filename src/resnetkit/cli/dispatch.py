"""What every command does alike: the shared options, the call, the output and the exit status."""

import contextlib
import inspect
import os
import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer import Option

import resnetkit
from resnetkit.core import host
from resnetkit.core.errors import Interrupted, ResnetkitError

SOME_UNREADABLE, MISTAKE, STOPPED, READER_LEFT = 1, 2, 130, 141


def _show_version(asked: bool) -> None:
    if asked:
        print(f"resnetkit {resnetkit.__version__}")
        raise typer.Exit


Version = Annotated[
    bool,
    Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit."),
]


def _shared(
    *,
    json: Annotated[bool, Option("--json", help="Print only JSON to standard output.")] = False,
    device: Annotated[
        str | None, Option(metavar="NAME", help="cpu, cuda, cuda:N or mps. By default the best.")
    ] = None,
    precision: Annotated[
        str | None, Option(metavar="NAME", help="fp32, bf16 or fp16. By default the fastest.")
    ] = None,
    threads: Annotated[
        int | None, Option(metavar="N", help="CPU threads. By default one for each core.")
    ] = None,
    backend: Annotated[
        str | None, Option(metavar="NAME", help="native or torch. By default the faster.")
    ] = None,
    version: Version = False,
) -> None: ...


def commands_of(app: typer.Typer) -> Callable[[str], Callable[[Callable[..., None]], None]]:
    def command(example: str) -> Callable[[Callable[..., None]], None]:
        def register(declared: Callable[..., None]) -> None:
            def run(json: bool, version: bool, **arguments: Any) -> None:
                raise typer.Exit(_call(declared.__name__, arguments, json))

            parameters = [
                p
                for function in (declared, _shared)
                for p in inspect.signature(function).parameters.values()
            ]
            run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
            run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
            app.command(declared.__name__, help=declared.__doc__, epilog=f"Example: {example}")(run)

        return register

    return command


def _call(name: str, arguments: dict[str, Any], as_json: bool) -> int:
    with host.importing():
        from resnetkit.cli import bars, output, printing

    display = bars.Display()
    printer = printing.Printer(
        display, as_json, ranked=name == "predict" and arguments["top"] is not None
    )
    prints = os.environ.get("RANK", "0") == "0" or name not in (
        "train",
        "eval",
        "study",
    )  # once, under torchrun
    try:
        with display, contextlib.redirect_stdout(sys.stderr):
            with host.importing():
                function = getattr(resnetkit, name)
            # Commands that run no network take the hardware options too, so that a script can pass them everywhere.
            taken = inspect.signature(function).parameters
            given = {**arguments, "progress": display, "stream": printer.print}
            result = function(
                **{key: value for key, value in given.items() if value is not None and key in taken}
            )
        if prints and "stream" not in taken:
            printer.print(result)
    except printing.ReaderLeft:
        return READER_LEFT
    except (ResnetkitError, OSError) as error:
        print("Error:", "\n".join(map(output.printable, str(error).split("\n"))), file=sys.stderr)
        return MISTAKE
    except KeyboardInterrupt as stop:
        hint = " Add --resume to the same command to go on." if "resume" in arguments else ""
        if prints:
            print(
                output.printable(str(stop)) if isinstance(stop, Interrupted) else f"Stopped.{hint}",
                file=sys.stderr,
            )
        return STOPPED
    return SOME_UNREADABLE if printer.unreadable else 0
