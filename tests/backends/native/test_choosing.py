"""When the native back end is chosen, and runs that go through it."""

import functools
import json
import signal

import pytest
import torch
from helpers import TINY, Crash, history, on_cpu, stop_at
from safetensors.torch import load_file
from torch import nn

import resnetkit
from resnetkit.backends import choosing, onednn
from resnetkit.backends.native import builds, library, trial
from resnetkit.backends.native.inference import PackedBlock
from resnetkit.backends.native.training import NativeBlock
from resnetkit.config.hardware import Hardware
from resnetkit.runtime import cpu_features

needs_int16 = pytest.mark.skipif("avx2" not in cpu_features(), reason="int16 is for x86")


@pytest.fixture
def reloading(monkeypatch):
    """Libraries are chosen and loaded anew, and forgotten afterwards."""
    monkeypatch.setattr(library, "load", functools.cache(library.load.__wrapped__))


@pytest.fixture
def plain_avx2(reloading, unmeasured, monkeypatch):
    monkeypatch.setenv("ATEN_CPU_CAPABILITY", "avx2")


@pytest.fixture
def unmeasured(monkeypatch):
    """A processor that has to be tried, on workloads that are tiny."""
    monkeypatch.setattr(trial, "FASTER_THAN_PYTORCH", set())
    monkeypatch.setattr(trial, "_verdicts", {})
    monkeypatch.setattr(
        trial, "WORKLOADS", [workload._replace(images=2, side=6) for workload in trial.WORKLOADS]
    )


def set_clock(monkeypatch, native_seconds):
    """Makes each turn of the kernels take that long, and each of PyTorch one second."""
    turns = iter([native_seconds, 1.0] * 1000)
    monkeypatch.setattr(trial, "_seconds", lambda work: next(turns))


@pytest.mark.parametrize("fault", ["did not compile", "have not been compiled", "do not load"])
def test_without_kernels_training_works_and_one_note_says_why(
    fault, reloading, monkeypatch, photos, tmp_path
):
    folder = tmp_path / "built"
    folder.mkdir()
    if fault == "did not compile":
        (folder / builds.FAILURE_FILE).write_text("no room")
    if fault == "do not load":
        for path in builds.BUILT.iterdir():
            (folder / path.name).write_text("damaged")
    monkeypatch.setattr(builds, "BUILT", folder)
    options = {**TINY, "steps": 2, "device": "cpu"}

    result = resnetkit.train(photos, **options, out="run")
    assert result.backend == "torch"
    assert result.precision != "int16"
    assert len([note for note in result.notes if fault in note]) == 1
    assert fault not in str(resnetkit.train(photos, **options, out="quiet", backend="torch").notes)
    with pytest.raises(resnetkit.ResnetkitError, match=f"{fault}.*Leave out --backend"):
        resnetkit.train(photos, **options, out="other", backend="native")


@pytest.mark.skipif(builds.this_platform().endswith(("arm64", "aarch64")), reason="these are x86's")
@pytest.mark.parametrize(
    ("features", "names"),
    [
        ("avx2 fma3", "avx2-fp32 avx2-int16 avx2-bf16"),
        ("avx2 fma3 avx_vnni", "avx2-fp32 avxvnni-int16 avx2-bf16"),
        ("avx2 fma3 avx512_f avx512_bw avx512_dq avx512_vl", "avx512-fp32 avx2-int16 avx2-bf16"),
        (
            "avx2 fma3 avx512_f avx512_bw avx512_dq avx512_vl avx512_vnni avx512_bf16 avx_vnni",
            "avx512-fp32 avx512-int16 avx512-bf16",
        ),
    ],
    ids=["Zen 3", "Alder Lake", "Skylake-X", "Zen 5"],
)
def test_a_processor_gets_the_best_build_that_it_can_run(features, names, reloading, monkeypatch):
    monkeypatch.setattr(library, "cpu_features", lambda: frozenset(features.split()))
    monkeypatch.setattr(library, "KernelLibrary", lambda build, path: build.name)
    assert [library.load(precision) for precision in ("fp32", "int16", "bf16")] == names.split()


@needs_int16
@pytest.mark.parametrize(("seconds", "precision"), [(0.7, "int16"), (1.0, "fp32")])
def test_without_bf16_the_default_is_int16_where_a_trial_finds_it_faster(
    plain_avx2, monkeypatch, seconds, precision
):
    set_clock(monkeypatch, seconds)
    threads = torch.get_num_threads()
    assert choosing.start_runtime(Hardware("cpu")).precision == precision
    assert torch.get_num_threads() == threads
    set_clock(monkeypatch, 1.7 - seconds)
    trial._verdicts.clear()  # as in a new process, which must choose alike
    assert choosing.start_runtime(Hardware("cpu")).precision == precision
    assert choosing.start_runtime(Hardware("cpu", "fp32")).precision == "fp32"
    assert choosing.start_runtime(Hardware("cpu", backend="torch")).precision == "fp32"


@needs_int16
def test_asking_to_compile_takes_fp32_in_place_of_the_default_int16(
    plain_avx2, photos, monkeypatch
):
    set_clock(monkeypatch, 0.5)
    monkeypatch.setattr(torch, "compile", lambda module, **options: module)
    result = resnetkit.train(photos, **TINY, steps=1, device="cpu", set={"compile": True})
    assert (result.backend, result.precision) == ("torch", "fp32")


def test_int16_is_refused_on_pytorchs_operators(photos):
    with pytest.raises(resnetkit.ResnetkitError, match=r"int16 needs.*Leave out --precision"):
        resnetkit.train(photos, **TINY, device="cpu", precision="int16", backend="torch")


@needs_int16
@pytest.mark.parametrize("first", ["int16", "fp32"])
def test_a_run_keeps_its_precision_and_resumes_bit_for_bit(plain_avx2, photos, monkeypatch, first):
    def train(out, **options):
        settings = {"checkpoint_steps": 1}
        common = {**TINY, "steps": 4, "batch_size": 8, "device": "cpu", "set": settings}
        return resnetkit.train(photos, **common, out=out, **options)

    def weights(out):
        return torch.cat([x.flatten() for x in load_file(f"{out}/model.safetensors").values()])

    other = "fp32" if first == "int16" else "int16"
    train("whole", precision=first, backend="native")
    train("other", precision=other, backend="native")
    for out in ("parts", "moved"):
        with pytest.raises(Crash):
            train(out, precision=first, backend="native", progress=stop_at("network", 2))
    set_clock(monkeypatch, 0.5 if other == "int16" else 2)  # a new run would get the other
    assert train("parts", resume=True).precision == first
    assert torch.equal(weights("parts"), weights("whole"))
    assert not torch.equal(weights("other"), weights("whole"))
    assert train("moved", resume=True, backend="torch").precision == "fp32"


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
    monkeypatch.setattr(trial, "FASTER_THAN_PYTORCH", {library.load("bf16").build.name})
    monkeypatch.setattr(choosing, "has_bf16", lambda device: True)
    set_clock(monkeypatch, 2)
    for features, name in ((set(), "native"), ({"amx_bf16"}, "torch")):
        monkeypatch.setattr(trial, "cpu_features", lambda features=features: features)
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
