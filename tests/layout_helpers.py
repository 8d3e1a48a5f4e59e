"""Folders described by a mapping, for tests of how layouts are recognised."""

import io
import itertools
import json
from pathlib import Path

from helpers import picture

from resnetkit.core.progress import Reporter
from resnetkit.data.opening import open_dataset

_numbers = itertools.count()
_png = io.BytesIO()
picture(0, 0).save(_png, "PNG")


def tree(images=(), files=None, root=None):
    """Make a folder with a picture at each of `images`, and `files` of text, lines or JSON."""
    root = Path(root or f"data{next(_numbers)}")
    for name, content in (dict.fromkeys(images, _png.getvalue()) | (files or {})).items():
        if isinstance(content, dict) or (isinstance(content, list) and name.endswith(".json")):
            content = json.dumps(content)
        elif isinstance(content, list):
            content = "".join(
                f"{line if isinstance(line, str) else json.dumps(line)}\n" for line in content
            )
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return root


def opened(data):
    return open_dataset(data, Reporter())


def problems(data):
    return {(problem.kind, problem.path) for problem in opened(data).problems}
