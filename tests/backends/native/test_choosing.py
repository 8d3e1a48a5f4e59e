"""When the native back end is chosen, and runs that go through it."""

import json
import signal
from dataclasses import replace

import pytest
import torch
from helpers import TINY, Crash, history, on_cpu, stop_at
from safetensors.torch import load_file
from torch import nn

import resnetkit
from resnetkit.backends import choosing, onednn
from resnetkit.backends.native import library, trial
from resnetkit.backends.native.inference import PackedBlock
from resnetkit.backends.native.training import NativeBlock
from resnetkit.core.progress import Reporter


@pytest.fixture
def no_compiler(monkeypatch, tmp_path):
    monkeypatch.setattr(library, "_outcomes", {})
    monkeypatch.setenv("RESNETKIT_KERNEL_CACHE", str(tmp_path / "empty"))
    monkeypatch.setenv("CXX", "absent++")


@pytest.fixture
def unmeasured(monkeypatch, tmp_path):
    """A processor that has to be tried, on workloads that are tiny."""
    monkeypatch.setattr(trial, "MEASURED", set())
    monkeypatch.setattr(trial, "_verdicts", {})
    monkeypatch.setattr(
        trial, "WORKLOADS", [workload._replace(images=2, side=6) for workload in trial.WORKLOADS]
    )
    monkeypatch.setenv("RESNETKIT_KERNEL_CACHE", str(tmp_path))


def set_clock(monkeypatch, native_seconds):
    """Makes each turn of the kernels take that long, and each of PyTorch one second."""
    turns = iter([native_seconds, 1.0] * 1000)
    monkeypatch.setattr(trial, "_seconds", lambda work: next(turns))


def test_without_a_compiler_training_works_and_one_note_says_what_it_would_gain(
    no_compiler, photos
):
    result = resnetkit.train(photos, **TINY, steps=2, out="run", device="cpu")
    assert result.backend == "torch"
    assert len([note for note in result.notes if "g++ or clang++" in note]) == 1
    with pytest.raises(
        resnetkit.ResnetkitError, match=r"cannot run: CXX names 'absent\+\+'.*Leave out --backend"
    ):
        resnetkit.train(photos, **TINY, steps=2, out="other", device="cpu", backend="native")


def test_nothing_is_compiled_for_those_who_will_not_use_it(no_compiler):
    choosing.choose(on_cpu(backend="torch"), Reporter())
    choosing.choose(replace(on_cpu(backend="auto"), device=torch.device("cuda")), Reporter())
    assert not library._outcomes


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(("seconds", "name"), [(0.5, "native"), (0.95, "torch")])
def test_an_unmeasured_processor_gets_what_a_trial_finds_faster(
    unmeasured, monkeypatch, precision, seconds, name
):
    monkeypatch.setattr(choosing, "has_bf16", lambda device: True)
    set_clock(monkeypatch, seconds)
    state = torch.get_rng_state()
    with torch.inference_mode():
        assert choosing.choose(on_cpu(precision, "auto")).name == name
    assert torch.equal(torch.get_rng_state(), state)
    set_clock(monkeypatch, 1.45 - seconds)
    trial._verdicts.clear()  # as in a new process, which must choose alike
    assert choosing.choose(on_cpu(precision, "auto")).name == name
    assert choosing.choose(on_cpu(precision, "native")).name == "native"


def test_emulated_bf16_is_left_to_pytorch_without_a_trial(unmeasured, monkeypatch):
    monkeypatch.setattr(choosing, "has_bf16", lambda device: False)
    set_clock(monkeypatch, 0.1)
    assert choosing.choose(on_cpu("bf16", "auto")).name == "torch"


def test_kernels_that_give_wrong_answers_lose_the_trial(unmeasured, monkeypatch):
    set_clock(monkeypatch, 0.1)
    forward = NativeBlock.forward
    monkeypatch.setattr(NativeBlock, "forward", lambda block, x: 1.1 * forward(block, x))
    assert choosing.choose(on_cpu(backend="auto")).name == "torch"


def test_a_processor_with_amx_gets_a_trial_in_bf16(unmeasured, monkeypatch):
    monkeypatch.setattr(trial, "MEASURED", {(library.instructions(), "bf16")})
    monkeypatch.setattr(choosing, "has_bf16", lambda device: True)
    set_clock(monkeypatch, 2)
    abilities = dict(torch.cpu.get_capabilities())
    for amx, name in ((False, "native"), (True, "torch")):
        monkeypatch.setattr(
            torch.cpu, "get_capabilities", lambda amx=amx: abilities | {"amx_bf16": amx}
        )
        assert choosing.choose(on_cpu("bf16", "auto")).name == name


@pytest.mark.parametrize("name", ["cifar-resnet8", "cifar-resnet11-bottleneck", "cifar-preact8"])
def test_whole_networks_work_in_bf16(name):
    runtime = on_cpu("bf16", "native")
    backend = choosing.choose(runtime)
    network, x = resnetkit.network(name, 3).train(), torch.randn(4, 3, 12, 12)
    layers = nn.Sequential(network.stem, network.stages)
    with runtime.autocast():
        trained = backend.for_training(layers)(x)
    for ours, exact in (
        (trained, layers(x)),
        (backend.for_inference(layers)(x.bfloat16()), layers.eval()(x)),
    ):
        assert ours.dtype == torch.bfloat16
        assert (ours - exact).norm() < 0.05 * exact.norm()


def test_grouped_blocks_are_predicted_by_onednn():
    if not onednn.available(on_cpu()):
        pytest.skip("needs oneDNN")
    stage = resnetkit.network("cifar-resnet14", 3).stages[0].eval()
    x = torch.randn(2, 16, 6, 6)
    stage[1].layers[0].conv = nn.Conv2d(16, 16, 3, padding=1, groups=4, bias=False)
    fast = choosing.choose(on_cpu(backend="native")).for_inference(stage)
    assert [type(block) for block in fast] == [PackedBlock, onednn.FusedBlock]
    torch.testing.assert_close(fast(x), stage(x), atol=1e-4, rtol=0)


def test_a_run_follows_pytorchs_losses_and_keeps_its_back_end_when_resumed(
    photos, unmeasured, monkeypatch, tmp_path
):
    def train(out, **options):
        # At the recipe's own learning rate, differences in rounding grow about tenfold a step.
        return resnetkit.train(
            photos,
            **TINY,
            steps=6,
            lr=0.01,
            batch_size=16,
            out=out,
            device="cpu",
            precision="fp32",
            **options,
        )

    def stop(event):
        if event.stage == "network" and event.done == 3:
            signal.raise_signal(signal.SIGINT)

    def losses(out):
        return [line["loss"] for line in history(out)]

    train("whole", backend="native")
    train("pytorch", backend="torch")
    assert losses("whole") == pytest.approx(losses("pytorch"), rel=0.002)
    assert losses("whole") != losses("pytorch")
    with pytest.raises(KeyboardInterrupt):
        train("parts", backend="native", progress=stop)
    set_clock(monkeypatch, 2)  # a new run would now get PyTorch
    assert train("parts", resume=True).backend == "native"
    whole, parts = (load_file(tmp_path / out / "model.safetensors") for out in ("whole", "parts"))
    assert all(torch.equal(whole[name], parts[name]) for name in whole)


@pytest.mark.parametrize(("device", "backend"), [("cpu", "torch"), ("cuda:0", "native")])
def test_a_run_from_a_gpu_goes_on_with_the_faster_back_end(
    photos, unmeasured, monkeypatch, tmp_path, device, backend
):
    options = {
        **TINY,
        "steps": 4,
        "batch_size": 8,
        "out": "run",
        "precision": "fp32",
        "set": {"checkpoint_steps": 1},
    }
    with pytest.raises(Crash):
        resnetkit.train(photos, **options, backend="torch", progress=stop_at("network", 2))
    manifest = tmp_path / "run/run.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"device": device}))
    set_clock(monkeypatch, 0.5)
    assert resnetkit.train(photos, **options, resume=True).backend == backend
