"""The command line: parse, call one public function, print. It has no defaults of its own."""

import signal

from PIL import Image

from resnetkit.cli import streams
from resnetkit.cli.commands import app
from resnetkit.core import host
from resnetkit.data.decode import MAX_PIXELS


def main() -> None:
    host.tune_own_process()
    streams.prepare()
    Image.MAX_IMAGE_PIXELS = MAX_PIXELS  # Pillow's own is lower than some cameras need
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # stop as on Ctrl-C
    app(prog_name="resnet")
