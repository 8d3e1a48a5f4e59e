"""The default number of threads under torchrun and in containers."""

import os

import pytest
import torch

from resnetkit import runtime
from resnetkit.config.hardware import Hardware
from resnetkit.core import cores


@pytest.fixture(autouse=True)
def sixteen_cores(monkeypatch, tmp_path):
    """Be on a machine with 16 cores, whose cgroup files are in the test's folder."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(16), raising=False)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 16)
    monkeypatch.setattr(cores, "CGROUP_LIST", tmp_path / "cgroup")
    monkeypatch.setattr(cores, "CGROUP_ROOT", tmp_path)


@pytest.mark.parametrize(
    ("processes", "omp_threads", "expected"), [(4, 1, 4), (32, 1, 1), (4, 2, 2), (1, 1, 1)]
)
def test_torchruns_processes_divide_the_cores(monkeypatch, processes, omp_threads, expected):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(processes))
    monkeypatch.setattr(torch, "get_num_threads", lambda: omp_threads)
    assert runtime.start(Hardware("cpu")).threads == expected
    assert runtime.start(Hardware("cpu", threads=1)).threads == 1


def version_1(quota):
    return {"cpu/cpu.cfs_quota_us": f"{quota}\n", "cpu/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "250000 100000\n"}, 3),
        ("0::/", {"cpu.max": "10000 100000\n"}, 1),
        ("0::/", {"cpu.max": "6400000 100000\n"}, 16),
        ("0::/pod/job", {"pod/cpu.max": "100000 50000\n", "pod/job/cpu.max": "max 100000\n"}, 2),
        ("3:cpuset:/\n2:cpu,cpuacct:/docker/f00d", version_1(400000), 4),
        ("2:cpu,cpuacct:/", version_1(-1), 16),
    ],
)
def test_a_quota_limits_the_threads(tmp_path, membership, files, expected):
    for name, text in {"cgroup": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert runtime.start(Hardware("cpu")).threads == expected
    assert Hardware().workers == expected
    assert runtime.start(Hardware("cpu", threads=20)).threads == 20
