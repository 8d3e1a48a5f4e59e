"""How torchrun, Windows and macOS differ, simulated here."""

import sys
import time
from pathlib import Path
from types import SimpleNamespace

import filelock
import numpy as np
import pytest
import torch
from helpers import FIXTURES, TINY, Crash, class_folders, refusal, stop_at
from system_helpers import IS_WINDOWS

import resnetkit
from resnetkit import ResnetkitError, runtime
from resnetkit.config.hardware import Hardware
from resnetkit.core import files, locks
from resnetkit.retrieval import searching, store
from resnetkit.runtime import accelerators, group, memory
from resnetkit.workflows import loading


@pytest.fixture
def second_of_two(monkeypatch):
    """Be the second of two processes with two GPUs. Returns the back ends asked of torch."""
    for name, value in {"WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2, "LOCAL_RANK": 1}.items():
        monkeypatch.setenv(name, str(value))
    cuda, asked = accelerators.ACCELERATORS["cuda"], []
    monkeypatch.setattr(cuda, "module", SimpleNamespace(device_count=lambda: 2))
    monkeypatch.setattr(cuda, "obstacle", lambda device, training: None)
    monkeypatch.setattr(group.atexit, "register", lambda function: None)
    monkeypatch.setattr(group.dist, "init_process_group", asked.append)
    monkeypatch.setattr(group.dist, "get_rank", lambda: 0)
    monkeypatch.setattr(group.dist, "get_world_size", lambda: 2)
    return asked


@pytest.mark.parametrize(("nccl", "backend"), [(True, "cpu:gloo,cuda:nccl"), (False, "gloo")])
def test_each_process_takes_its_own_gpu_with_nccl_where_there_is_one(
    monkeypatch, second_of_two, nccl, backend
):
    monkeypatch.setattr(group.dist, "is_nccl_available", lambda: nccl)
    assert str(runtime.start(Hardware(precision="fp32"), distributed=True).device) == "cuda:1"
    assert second_of_two == [backend]


def test_eval_runs_its_model_on_that_gpu_too(monkeypatch, second_of_two):
    def opened(models, hardware, *rest):
        raise Crash(hardware.device)

    monkeypatch.setattr(loading, "open_predictor", opened)
    with pytest.raises(Crash, match="cuda:1"):
        resnetkit.eval(FIXTURES / "run-1", "photos", precision="fp32")


@pytest.mark.parametrize(
    ("device", "cause"), [("cuda:0", "every process on one GPU"), ("mps", "cannot share")]
)
def test_processes_never_share_a_gpu(second_of_two, device, cause):
    with pytest.raises(ResnetkitError, match=cause):
        runtime.start(Hardware(device, "fp32"), distributed=True)


def test_one_process_does_not_fall_back_to_the_cpu_alone(monkeypatch, second_of_two):
    monkeypatch.setattr(
        accelerators.ACCELERATORS["cuda"], "obstacle", lambda device, training: "it is full"
    )
    with pytest.raises(ResnetkitError, match="cuda:1 cannot be used: it is full"):
        runtime.start(Hardware(), distributed=True)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no working CUDA")
def test_a_counted_gpu_with_no_driver_leaves_the_cpu(monkeypatch, photos):
    """The real CUDA runtime fails here, as it does behind a driver that is too old."""
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    notes = resnetkit.predict(FIXTURES / "run-1", photos / "a/0.png", backend="torch").notes
    assert notes[0].startswith("This runs on the CPU, because cuda:0 cannot be used: ")


@pytest.mark.parametrize(
    ("name", "capability", "precision"),
    [
        ("NVIDIA GeForce GTX 1660", (7, 5), "fp32"),
        ("NVIDIA GeForce MX450", (7, 5), "fp32"),
        ("NVIDIA T400 4GB", (7, 5), "fp32"),
        ("Quadro T1000", (7, 5), "fp32"),
        ("Tesla T4", (7, 5), "fp16"),
        ("NVIDIA GeForce RTX 2060", (7, 5), "fp16"),
        ("NVIDIA TITAN V", (7, 0), "fp16"),
        ("NVIDIA H100 PCIe", (9, 0), "bf16"),
        ("gfx906:sramecc+:xnack-", (9, 0), "fp32"),
        ("gfx1010:xnack-", (10, 1), "fp32"),
        ("gfx1030", (10, 3), "fp32"),
        ("gfx90a:sramecc+:xnack-", (9, 0), "bf16"),
        ("gfx942", (9, 4), "bf16"),
        ("gfx1100", (11, 0), "bf16"),
    ],
)
def test_only_gpus_with_matrix_units_take_half_precision(monkeypatch, name, capability, precision):
    cuda = accelerators.ACCELERATORS["cuda"]
    module = SimpleNamespace(
        device_count=lambda: 1,
        get_device_name=lambda device: name,
        get_device_capability=lambda device: capability,
        get_device_properties=lambda device: SimpleNamespace(gcnArchName=name),
    )
    monkeypatch.setattr(cuda, "module", module)
    monkeypatch.setattr(cuda, "obstacle", lambda device, training, dtype=None: None)
    monkeypatch.setattr(torch.version, "hip", "7.0" if name.startswith("gfx") else None)
    assert runtime.start(Hardware()).precision == precision


def test_fp16_is_refused_on_a_cpu(photos):
    assert "fp16 is for GPUs" in refusal(
        "eval", FIXTURES / "run-1", photos, "--device", "cpu", "--precision", "fp16"
    )


def test_only_running_out_of_memory_is_explained_as_that():
    with (
        pytest.raises(ResnetkitError, match="ran out of memory"),
        memory.explaining_out_of_memory(),
    ):
        raise RuntimeError("MPS backend out of memory (MPS allocated: 9.00 GiB)")
    with pytest.raises(RuntimeError, match="another"), memory.explaining_out_of_memory():
        raise RuntimeError("another fault")


def test_a_stopped_run_offers_resume_where_the_lock_deletes_its_file(monkeypatch, photos):
    class AsOnWindows(filelock.FileLock):
        def release(self, force=False):
            if self.is_locked:
                super().release(force)
                Path(self.lock_file).unlink(missing_ok=True)

    monkeypatch.setattr(locks, "FileLock", AsOnWindows)
    with pytest.raises(Crash):
        resnetkit.train(
            photos, **TINY, steps=2, batch_size=4, out="run", progress=stop_at("network", 0)
        )
    assert "or add --resume" in refusal("train", photos, "--out", "run")


@pytest.mark.skipif(not IS_WINDOWS, reason="other systems replace a file that is open")
def test_a_file_that_another_program_has_open_is_replaced_once_it_is_closed(monkeypatch):
    path = Path("labels.csv")
    path.write_bytes(b"old")
    with path.open("rb") as reader:
        monkeypatch.setattr(time, "sleep", lambda seconds: None)
        with pytest.raises(ResnetkitError, match=r"labels\.csv: .* open in another program"):
            files.write_atomically(path, b"new")
        assert (list(Path().iterdir()), path.read_bytes()) == ([path], b"old")

        monkeypatch.setattr(time, "sleep", lambda seconds: reader.close())
        files.write_atomically(path, b"new")
    assert path.read_bytes() == b"new"


@pytest.mark.skipif(sys.platform != "linux", reason="reads the process's memory maps")
def test_an_index_is_not_mapped_when_it_is_replaced(monkeypatch, tmp_path):
    def write(path, content):
        mapped.append(str(path.resolve()) in Path("/proc/self/maps").read_text())
        write_atomically(path, content)

    mapped, write_atomically = [], store.write_atomically
    monkeypatch.setattr(store, "write_atomically", write)
    for count in (2, 3):
        resnetkit.index(
            FIXTURES / "run-1", class_folders(tmp_path / "photos", {"a": count}), out="index"
        )
    assert mapped == [False, False]


def test_search_is_exact_and_loads_no_second_openmp(monkeypatch):
    from sklearn.neighbors import NearestNeighbors

    monkeypatch.setitem(sys.modules, "faiss", None)
    vectors = torch.nn.functional.normalize(
        torch.randn(200, 9, generator=torch.Generator().manual_seed(0))
    )
    distances, positions = (
        NearestNeighbors(metric="cosine").fit(vectors.numpy()).kneighbors(vectors[7:8].numpy(), 6)
    )
    np.testing.assert_allclose(
        searching.nearest(vectors, vectors[7], 6), np.c_[positions[0], 1 - distances[0]], atol=1e-5
    )
