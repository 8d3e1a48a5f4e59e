"""The command line: parse, call one public function, print. It has no defaults of its own."""

import signal

from resnetkit.cli.commands import app


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # stop as on Ctrl-C
    app(prog_name="resnet")
