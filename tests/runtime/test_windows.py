"""Windows' drives, refusals and pipes, simulated here."""

import errno
import ntpath
import os
import tempfile
from pathlib import PureWindowsPath
from types import SimpleNamespace
from unittest import mock

import pytest

from resnetkit import ResnetkitError
from resnetkit.cli import streams
from resnetkit.core import downloads, files
from resnetkit.core.progress import Reporter
from resnetkit.data import tree
from resnetkit.data.formats import yolo


@pytest.mark.parametrize(
    ("base", "place", "existing", "name"),
    [
        ("", "C:/data/x", "C:/data/x", "../data/x"),
        ("", r"D:\data\x", "D:/data/x", "D:/data/x"),
        (r"D:\data", "x", "D:/data/x", "D:/data/x"),
        ("", r"\\server\share\x", "//server/share/x", "//server/share/x"),
        ("", "D:/moved/x", "C:/set/x", "x"),
    ],
)
def test_a_yolo_config_may_name_any_drive(monkeypatch, base, place, existing, name):
    paths = mock.Mock(wraps=ntpath, exists=lambda path: path == PureWindowsPath(existing))
    for module in (yolo, tree):
        monkeypatch.setattr(module, "os", SimpleNamespace(path=paths))
        monkeypatch.setattr(module, "Path", PureWindowsPath)
    assert yolo._existing(tree.Tree(PureWindowsPath("C:/set")), base, place) == name


def download_to(path):
    remote = downloads.RemoteFile(path.with_name("absent").as_uri(), "md5", "0")
    downloads.fetch("it", [remote], path.parent, Reporter())


@pytest.mark.parametrize("write", [files.writable, download_to])
def test_a_folder_that_refuses_files_is_asked_once(monkeypatch, tmp_path, write):
    refuse = mock.Mock(side_effect=PermissionError(errno.EACCES, "Access is denied"))
    windows = SimpleNamespace(**vars(os) | {"name": "nt", "open": refuse, "mkdir": refuse})
    with monkeypatch.context() as patch:
        patch.setattr(tempfile, "_os", windows)
        patch.setattr(tempfile, "TMP_MAX", 100)  # rather than Windows' two billion
        patch.setattr(os, "open", refuse)
        with pytest.raises(ResnetkitError, match=r"Cannot write .*: Access is denied"):
            write(tmp_path / "file")
    assert refuse.call_count == 1


@pytest.mark.parametrize(
    ("platform", "number", "expected"),
    [
        ("win32", errno.EINVAL, streams.ReaderLeft),
        ("win32", errno.ENOSPC, ResnetkitError),
        ("linux", errno.EINVAL, ResnetkitError),
        ("linux", errno.EPIPE, streams.ReaderLeft),
    ],
)
@pytest.mark.parametrize("method", ["write", "flush"])
def test_a_closed_pipe_is_told_from_other_failures(monkeypatch, platform, number, expected, method):
    stdout = mock.Mock(isatty=lambda: False)
    getattr(stdout, method).side_effect = OSError(number, os.strerror(number))
    process = SimpleNamespace(platform=platform, stdout=stdout, stderr=mock.Mock())
    monkeypatch.setattr(streams, "sys", process)
    streams.prepare()
    with pytest.raises(expected):
        streams.write_lines(process.stdout, ["line"])
