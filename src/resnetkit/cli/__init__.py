"""The command line: parse, call one public function, print. It has no defaults of its own."""

from resnetkit.cli.commands import app


def main() -> None:
    app(prog_name="resnet")
