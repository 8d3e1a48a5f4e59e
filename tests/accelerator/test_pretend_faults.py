"""Faults that only a pretend device can show: breaking, running out of memory, or being old."""

from pathlib import Path

import pytest
import torch
from box_helpers import FEWEST, scene
from helpers import FIXTURES, TINY, as_json, history, picture, refusal
from pretend_device import NAME, compute
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import resnetkit
from resnetkit import ResnetkitError, runtime
from resnetkit.backends import choosing
from resnetkit.config.hardware import Hardware
from resnetkit.runtime import accelerators

MODEL = FIXTURES / "run-1"
# With fixed BatchNorm statistics, how a batch is split into passes changes nothing but rounding.
SHORT = {
    **TINY,
    "steps": 4,
    "batch_size": 8,
    "lr": 0.001,
    "set": {"frozen_norms": True, "evaluations": 0},
}
ONE_IMAGE = 16 * 32 * 32 * 4  # bytes in the largest maps of cifar-resnet8


def train_briefly(data, **settings):
    return resnetkit.train(data, **SHORT | {"set": SHORT["set"] | settings})


def test_the_pretend_device_refuses_what_real_ones_do():
    on_device = torch.ones(2, device=NAME)
    for mistake in (
        on_device.double,
        on_device.numpy,
        lambda: on_device + torch.ones(2),
        lambda: torch.ones(2)[on_device.long()],
    ):
        with pytest.raises((TypeError, RuntimeError)):
            mistake()
    assert (on_device[torch.tensor([0])] + torch.tensor(2.0)).tolist() == [3]


def test_a_gpu_that_is_counted_but_cannot_run_is_passed_over_with_a_note(gpu, few):
    cause = "The NVIDIA driver on your system is too old (found version 11040)"
    gpu.broken = f"{cause}. Please update your GPU driver"
    note = f"This runs on the CPU, because {NAME}:0 cannot be used: {cause}"
    result = resnetkit.train(few, **TINY, steps=1, backend="torch")
    assert result.device == "cpu"
    assert [text.startswith(note) for text in result.notes].count(True) == 1
    for command in (
        ["eval", MODEL, few],
        ["index", MODEL, few, "--out", "index"],
        ["search", "index", few / "a/0.png"],
    ):
        assert as_json(*command, "--backend", "torch")["notes"][0].startswith(note)
    assert f"{cause}. Free its memory" in refusal("predict", MODEL, few, "--device", NAME)


def test_a_gpu_with_wrong_gradients_predicts_but_does_not_train(monkeypatch):
    def wrong(operator, args, kwargs):
        result = compute(operator, args, kwargs)
        if operator is torch.ops.aten.native_batch_norm_backward.default:
            return (result[0] * 3, *result[1:])
        return result

    monkeypatch.setattr("pretend_device.compute", wrong)
    assert runtime.start(Hardware()).accelerated
    assert not runtime.start(Hardware(), training=True).accelerated


@pytest.mark.parametrize(("generation", "precision"), [(7, "fp16"), (8, "bf16")])
def test_a_gpu_whose_half_precision_is_broken_runs_in_fp32(
    monkeypatch, gpu, few, generation, precision
):
    def broken(operator, args, kwargs):
        result = compute(operator, args, kwargs)
        if operator is torch.ops.aten.convolution.default and result.dtype != torch.float32:
            return result * torch.nan
        return result

    gpu.generation = generation
    monkeypatch.setattr("pretend_device.compute", broken)
    fault = f"{NAME}:0 cannot compute in {precision}: its results differ from the CPU's."
    assert resnetkit.predict(MODEL, few / "a/0.png").notes[0].endswith(f"fp32, because {fault}")
    assert fault in refusal("predict", MODEL, few, "--precision", precision)
    started = runtime.start(Hardware())
    assert (started.accelerated, started.precision) == (True, "fp32")
    assert not choosing.supports_precision(precision, started)


@pytest.mark.parametrize(("release", "trains"), [("2.13.1", False), ("2.14.0", True)])
def test_a_mac_trains_on_its_gpu_from_the_release_with_right_gradients(
    monkeypatch, release, trains
):
    monkeypatch.setitem(accelerators.ACCELERATORS, NAME, accelerators.Mps(NAME))
    monkeypatch.setattr(torch, "__version__", release)
    assert runtime.start(Hardware()).accelerated
    assert runtime.start(Hardware(), training=True).accelerated == trains


@pytest.mark.parametrize(("generation", "precision"), [(6, "fp32"), (7, "fp16"), (8, "bf16")])
def test_each_generation_takes_its_fastest_precision(gpu, boxes, generation, precision):
    gpu.generation = generation
    gpu.float64 = precision == "fp16"  # as on CUDA, where GradScaler uses it
    detector, image = FIXTURES / "detector-1.safetensors", scene(3)[0]
    on_cpu = resnetkit.load(detector, device="cpu", precision="fp32", backend="torch")
    expected = on_cpu.predict(image)[0].objects[0]
    model = resnetkit.load(detector)
    gpu.convolutions.clear()
    assert model.predict(image)[0].objects[0].box == pytest.approx(expected.box, abs=1.5)
    assert {dtype for dtype, _ in gpu.convolutions} == {runtime.device.DTYPES[precision]}
    if precision != "fp32":
        result = resnetkit.train(
            boxes, model="cifar-resnet8", task="segment", steps=1, batch_size=2, set=FEWEST
        )
        assert result.precision == precision
        # A detector's shapes vary, so cuDNN's search for the fastest kernels would not pay.
        assert not any(searched for _, searched in gpu.convolutions)


@pytest.mark.parametrize(
    "source", [MODEL / "model.safetensors", FIXTURES / "detector-1.safetensors"]
)
def test_activations_beyond_fp16_are_refused_rather_than_answered(gpu, source):
    gpu.generation, gpu.float64 = 7, True
    with safe_open(source, "pt") as file:
        tensors, metadata = load_file(source), file.metadata()
    biases = [name for name in tensors if "conv3" in name and name.endswith("bias")]
    tensors[biases[0]] += 1e5
    save_file(tensors, "large.safetensors", metadata)
    with pytest.raises(ResnetkitError, match=r"too large for fp16\. Give --precision fp32"):
        resnetkit.load("large.safetensors").predict(scene(3)[0])
    assert not resnetkit.load("large.safetensors", precision="fp32").predict(scene(3)[0])[0].error


@pytest.mark.parametrize("callers", ["tf32", "ieee"])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_tf32_is_off_in_fp32_and_the_callers_setting_comes_back(request, callers, precision):
    cudnn = torch.backends.cudnn
    request.addfinalizer(lambda: setattr(cudnn, "allow_tf32", True))
    cudnn.conv.fp32_precision = callers
    with runtime.start(Hardware(precision=precision)).applied():
        assert cudnn.allow_tf32 == (precision != "fp32")
    assert (cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision) == (callers, "tf32")


def weights_of(result):
    return load_file(Path(result.run, "model.safetensors"))


@pytest.fixture(scope="module")
def cpu_weights(few, tmp_path_factory):
    options = {**SHORT, "device": "cpu", "precision": "fp32", "backend": "torch"}
    return weights_of(resnetkit.train(few, **options, out=tmp_path_factory.mktemp("cpu")))


@pytest.mark.parametrize("graphs", [True, False])
def test_small_networks_are_replayed_with_searched_kernels_and_learn_what_the_cpu_does(
    gpu, few, cpu_weights, graphs
):
    result = train_briefly(few, cuda_graphs=graphs)
    assert gpu.replays == (2 if graphs else 0)
    assert not any("passes" in note for note in result.notes)
    assert any(searched for _, searched in gpu.convolutions)
    assert not torch.backends.cudnn.benchmark
    torch.testing.assert_close(weights_of(result), cpu_weights)


@pytest.mark.parametrize("shortage", [{"largest_maps": 3 * ONE_IMAGE}, {"memory": 40 * ONE_IMAGE}])
def test_with_little_memory_a_step_takes_more_passes_to_the_same_weights(
    gpu, few, cpu_weights, shortage
):
    """The first device raises an error. The second would only swap."""
    vars(gpu).update(shortage)
    result = train_briefly(few, recompute=False)
    assert any("a step takes 4 passes" in note for note in result.notes)
    torch.testing.assert_close(weights_of(result), cpu_weights)


def test_a_detectors_passes_add_up_to_its_batch(gpu, boxes):
    settings = FEWEST | {"frozen_norms": True}

    def first_loss(out):
        result = resnetkit.train(
            boxes,
            model="cifar-resnet8",
            task="detect",
            steps=1,
            batch_size=4,
            set=settings,
            out=out,
        )
        return history(out)[0]["loss"], " ".join(result.notes)

    whole, _ = first_loss("whole")
    gpu.memory = 1 << 20
    split, notes = first_loss("split")
    assert "a step takes 4 passes" in notes
    assert split == pytest.approx(whole, rel=0.1)


def test_when_nothing_fits_the_message_names_the_settings_and_the_cpu_can_go_on(gpu, few):
    gpu.largest_maps = ONE_IMAGE - 1
    with pytest.raises(ResnetkitError, match=r"ran out of memory.*--set micro_batch"):
        resnetkit.train(few, **TINY, steps=1, batch_size=8, out="run")
    assert resnetkit.train(few, out="run", resume=True, device="cpu").steps == 1
    with pytest.raises(ResnetkitError, match=r"ran out of memory.*--device cpu"):
        resnetkit.load("run").predict([picture(0, 0)] * 4)
