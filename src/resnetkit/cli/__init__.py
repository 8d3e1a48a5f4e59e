"""The command line: parse, call one public function, print. It has no defaults of its own.

- `commands`: each command's arguments and help
- `dispatch`: makes a command of each, with the options that all share
- `calling`: calls the function of the command's name in `resnetkit`, and prints its result
- `text`: a result as lines of text
- `progress`: the progress bar, and notes
- `streams`: writing to standard output and standard error
"""

import signal

from PIL import Image

from resnetkit.cli import streams
from resnetkit.cli.commands import app
from resnetkit.core import host
from resnetkit.core.errors import MAX_PIXELS
from resnetkit.core.signals import TERMINATING_SIGNALS


def main() -> None:
    """Run `resnet`. It owns its process, so unlike the library it may change global settings."""
    host.tune_own_process()
    streams.prepare()
    Image.MAX_IMAGE_PIXELS = MAX_PIXELS  # Pillow's own is lower than some cameras need
    for number in TERMINATING_SIGNALS:
        signal.signal(number, signal.default_int_handler)  # stop as on Ctrl-C
    app(prog_name="resnet")
