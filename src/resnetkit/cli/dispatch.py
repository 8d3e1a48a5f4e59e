"""Making a command of a declaration in `commands`, with the options that all commands share."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer import Option

import resnetkit
from resnetkit.core import host

Declaration = Callable[..., None]  # a function with no body, whose parameters are the arguments


def _show_version(asked: bool) -> None:
    if asked:
        print(f"resnetkit {resnetkit.__version__}")
        raise typer.Exit


Version = Annotated[
    bool,
    Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit."),
]


def _shared_options(
    *,
    json: Annotated[bool, Option("--json", help="Print only JSON to standard output.")] = False,
    device: Annotated[
        str | None, Option(metavar="NAME", help="cpu, cuda, cuda:N or mps. By default the best.")
    ] = None,
    precision: Annotated[
        str | None,
        Option(metavar="NAME", help="fp32, bf16, fp16 or int16. By default the fastest."),
    ] = None,
    threads: Annotated[
        int | None, Option(metavar="N", help="CPU threads. By default one for each core.")
    ] = None,
    backend: Annotated[
        str | None, Option(metavar="NAME", help="native or torch. By default the faster.")
    ] = None,
    version: Version = False,
) -> None:
    """Declare the options that every command has."""


def commands_of(app: typer.Typer) -> Callable[[str], Callable[[Declaration], None]]:
    """Return the decorator `@command(example)`, which adds a declared command to `app`."""

    def command(example: str) -> Callable[[Declaration], None]:
        return lambda declaration: _add_command(app, declaration, example)

    return command


def _add_command(app: typer.Typer, declaration: Declaration, example: str) -> None:
    name = declaration.__name__

    def run(json: bool, version: bool, **arguments: Any) -> None:
        with host.importing():
            from resnetkit.cli import calling  # here, so that --help does without its imports

        raise typer.Exit(calling.call(name, arguments, json))

    # Typer reads a command's arguments from its signature.
    parameters = [
        *inspect.signature(declaration).parameters.values(),
        *inspect.signature(_shared_options).parameters.values(),
    ]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    app.command(name, help=declaration.__doc__, epilog=f"Example: {example}")(run)
