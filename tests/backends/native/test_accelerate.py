"""`accelerate` against eager PyTorch: on published networks, on odd code, and in a loop."""

import collections
import copy
import pickle
import random
import sys
from pathlib import Path

import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
from helpers import finished, python
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

import resnetkit
from resnetkit.backends.native import library

pytestmark = pytest.mark.filterwarnings("error:The back end native")


class PyTorchCalls(TorchFunctionMode):
    """Counts the functions that run on PyTorch's own operators."""

    def __init__(self):
        super().__init__()
        self.counts = collections.Counter()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.counts[func.__name__] += 1
        return func(*args, **(kwargs or {}))


def left_to_pytorch(module, x):
    """Return how many convolutions and BatchNorms do not run on the kernels."""
    with PyTorchCalls() as calls:
        resnetkit.accelerate(module)(x)
    return calls.counts["conv2d"], calls.counts["batch_norm"]


def step(module, x):
    """Return the output, all gradients as one vector, and all buffers as another."""
    random.seed(0)
    torch.manual_seed(1)
    x = x.detach().requires_grad_(x.requires_grad)
    output = module(x.clone())
    (output * torch.linspace(-1, 2, output.numel()).view(output.shape)).sum().backward()
    leaves = [x, *module.parameters()]
    gradients = [leaf.grad.flatten() for leaf in leaves if leaf.grad is not None]
    buffers = [buffer.flatten().double() for buffer in module.buffers()]
    return output, torch.cat(gradients), torch.cat([torch.zeros(1), *buffers])


def assert_near(ours, theirs, tolerance=1e-3):
    for result, expected in zip(ours, theirs, strict=True):
        assert result.shape == expected.shape
        assert (result - expected).norm() <= tolerance * expected.norm()


def assert_as_eager(module, x, tolerance=1e-3):
    eager = copy.deepcopy(module)
    ours, theirs = step(resnetkit.accelerate(module), x), step(eager, x)
    assert_near(ours, theirs, tolerance)
    assert ours[0].is_contiguous() == theirs[0].is_contiguous()


def with_random_norms(module):
    for norm in module.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.weight.data.uniform_(0.2, 0.6)[::3] *= -1
            norm.bias.data.normal_(std=0.3)
            norm.running_mean.normal_(std=0.1)
    return module


def chain(inputs=16, outputs=16):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()
    )


def maps():
    return torch.randn(3, 16, 8, 8, requires_grad=True)


# Published networks

FULLY_FUSED = {
    "torchvision's ResNet-18": lambda: torchvision.models.resnet18(num_classes=5),
    "torchvision's ResNet-50": lambda: torchvision.models.resnet50(num_classes=5),
    "timm's ResNet-18": lambda: timm.create_model("resnet18", num_classes=5),
    "timm's ResNet-50": lambda: timm.create_model("resnet50", num_classes=5),
    "our ResNet-20": lambda: resnetkit.network("cifar-resnet20", 5),
}


@pytest.mark.parametrize("name", FULLY_FUSED)
def test_a_resnet_runs_wholly_on_the_kernels_with_pytorchs_gradients(name):
    network, images = with_random_norms(FULLY_FUSED[name]()), torch.randn(3, 3, 64, 40)
    # Keep ReLUs away from zero. There rounding would switch a few, in PyTorch as in the kernels.
    for norm in network.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.bias.data.fill_(3)[::4] = -3
    assert_as_eager(network, images)
    assert left_to_pytorch(network, images) == (0, 0)


@pytest.mark.parametrize(
    "build",
    [
        lambda: timm.create_model("seresnext26d_32x4d", num_classes=5, drop_path_rate=0.3),
        lambda: timm.create_model("resnet10t", num_classes=5).eval(),
        lambda: timm.create_model("test_efficientnet", num_classes=5),
        lambda: torchvision.models.DenseNet(16, (2, 2), 32, num_classes=5),
        lambda: resnetkit.network("cifar-preact20", 5),
    ],
)
def test_other_networks_compute_what_they_did(build):
    assert_as_eager(with_random_norms(build()), torch.randn(4, 3, 64, 64), tolerance=1e-2)


# One's own code


class Own(nn.Module):
    """Two chains and some spare parts, wired by the function `wiring`."""

    def __init__(self):
        super().__init__()
        self.first, self.second = chain(), chain()[:2]
        self.scale = nn.Parameter(torch.tensor(0.7))
        self.activation = F.relu
        self.missing = None
        self.calls = 0


def own(forward):
    return with_random_norms(type("Wired", (Own,), {"forward": forward})())


def scaled_branch(self, x):
    return self.activation(x + self.scale * self.second(self.first(x)))


def gated(self, x, gain=2):
    y = self.second(self.first(x))
    images, channels, _, _ = y.size()
    if self.missing is None and not hasattr(self, "other"):
        y = y * y.mean((2, 3)).sigmoid().view(images, channels, 1, 1)
    return gain * y.relu()


def viewed_as_rows(self, x):
    y = self.first(x)
    return y.view(y.size(0), -1)


def activated_without_assignment(self, x):
    y = self.second(x)
    y.relu_()
    return y


def added_onto_the_input(self, x):
    alias = x
    x += self.second(2 * x)
    return self.first(alias)


def addend_changed_before_the_activation(self, x):
    shortcut = x * self.scale
    y = self.second(x) + shortcut
    shortcut.mul_(3)
    return y.relu() + shortcut


def broadcast_sum(self, x):
    return torch.relu(self.second(x)[:, :, :1] + x) + torch.add(self.second(x), x, alpha=2)


@pytest.mark.parametrize(
    "forward",
    [
        scaled_branch,
        gated,
        viewed_as_rows,
        activated_without_assignment,
        added_onto_the_input,
        addend_changed_before_the_activation,
        broadcast_sum,
    ],
)
def test_ones_own_wiring_is_fused_and_computes_the_same(forward):
    assert_as_eager(own(forward), maps())
    assert left_to_pytorch(own(forward), maps().detach()) == (0, 0)


def skipping_at_random(self, x):
    for _ in range(6):
        if random.random() < 0.5:
            x = self.first(x)
    return x


def with_a_frozen_part(self, x):
    with torch.no_grad():
        y = self.first(x)
    return self.second(y + x)


def branching_on_values(self, x):
    y = self.first(x)
    return self.second(y).view(len(y), -1) if y.sum() > 0 else y


def reading_its_own_notes(self, x):
    self.calls += 1
    self.last = self.first(x)
    return self.last * self.calls


def comparing_by_identity(self, x):
    return self.first(x) if x.dtype is torch.float32 else self.second(x)


def asking_for_a_gradient(self, x):
    return self.first(x) if self.scale.grad is None else self.second(x)


@pytest.mark.parametrize(
    "forward",
    [
        skipping_at_random,
        with_a_frozen_part,
        branching_on_values,
        reading_its_own_notes,
        comparing_by_identity,
        asking_for_a_gradient,
    ],
)
def test_code_that_cannot_be_recorded_runs_as_it_is_around_fused_parts(forward):
    module = own(forward)
    assert_as_eager(module, maps())
    assert module.calls == (forward is reading_its_own_notes)
    assert not any("forward" in vars(part) for part in module.modules())
    assert left_to_pytorch(own(forward), maps()) == (0, 0)


def test_checkpointing_inside_and_outside_gives_the_same_gradients():
    def recomputing(self, x):
        return self.second(checkpoint(self.first, x, use_reentrant=False))

    assert_as_eager(own(recomputing), maps())
    module, x = own(scaled_branch).eval(), maps()
    outputs = checkpoint(resnetkit.accelerate(module), x, use_reentrant=False), module(x)
    assert_near(*(torch.autograd.grad(output.sum(), x) for output in outputs))


def random_program(draw):
    """Return a module whose forward is a random list of statements on three variables."""
    parts, lines = {}, ["def forward(self, a):", "b, c = a * 2, a + 1"]
    for number in range(draw.randint(2, 5)):
        side = draw.choice([1, 3, 3, 5])
        padding = draw.choice([side // 2, "same"])
        parts[f"conv{number}"] = nn.Conv2d(16, 16, side, padding=padding, bias=draw.random() < 0.5)
        parts[f"norm{number}"] = nn.BatchNorm2d(16).train(draw.random() < 0.7)
        target, source, other = draw.choice("abc"), draw.choice("abc"), draw.choice("abc")
        lines.append(f"y = self.conv{number}({source})")
        options = [
            (0.8, f"y = self.norm{number}(y)"),
            (0.3, f"y += {other}"),
            (0.2, f"y = {other} + y"),
            (0.1, "c = y * 3"),
            (
                0.7,
                draw.choice(["y = F.relu(y, True)", "y = y.relu()", "y.relu_()", "y = y.tanh()"]),
            ),
        ]
        lines += [line for chance, line in options if draw.random() < chance]
        lines.append(f"{target} = y")
    namespace = {"F": F}
    exec("\n    ".join([*lines, "return a + b * c + y"]), namespace)
    module = type("Program", (nn.Module,), {"forward": namespace["forward"]})()
    for name, part in parts.items():
        module.add_module(name, part.requires_grad_(draw.random() < 0.8))
    return with_random_norms(module)


def test_random_programs_compute_the_same():
    for seed in range(80):
        torch.manual_seed(seed)
        assert_as_eager(
            random_program(random.Random(seed)), torch.randn(2, 16, 5, 4).requires_grad_()
        )


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_plain_chain_with_biases_odd_widths_and_pooling(layout):
    layers = [*chain(3, 32), nn.MaxPool2d(2), chain(32, 16), nn.MaxPool2d(3, 2, 1), chain(16, 10)]
    network = with_random_norms(nn.Sequential(*layers)).to(memory_format=layout)
    assert_as_eager(network, torch.randn(3, 3, 13, 18))
    assert left_to_pytorch(network, torch.randn(3, 3, 13, 18)) == (0, 1)


def test_layers_of_any_shape_compute_the_same():
    for seed in range(60):
        draw = random.Random(seed).choice
        torch.manual_seed(seed)
        side, inputs, outputs = draw([1, 2, 3, 3, 4, 5]), draw([4, 8, 12, 16]), draw([4, 16, 32])
        conv = nn.Conv2d(
            inputs,
            outputs,
            side,
            stride=draw([1, 1, 2, 2, 3, (1, 2)]),
            padding=draw([0, side // 2, side // 2, side]),
            dilation=draw([1, 1, 1, 2]),
            groups=draw([1, 1, 1, 4]),
            bias=draw([True, False]),
            padding_mode=draw(["zeros", "zeros", "zeros", "replicate"]),
        )
        norm = nn.BatchNorm2d(outputs, momentum=draw([0.1, None]), affine=draw([True, True, False]))
        pool = draw([nn.Identity(), nn.MaxPool2d(3, 2, 1), nn.MaxPool2d(2, ceil_mode=True)])
        network = nn.Sequential(chain(3, inputs), conv, norm, nn.ReLU(), pool, chain(outputs))
        images = torch.randn(draw([2, 3]), 3, draw([13, 16]), draw([14, 17]))
        assert_as_eager(network.train(draw([True, False])), images)


def test_dropout_draws_the_masks_that_it_would_have():
    assert_as_eager(nn.Sequential(chain(), nn.Dropout(0.5), chain(), nn.Dropout2d(0.3)), maps())


def test_int16_rounds_a_little():
    network, x = nn.Sequential(chain(32, 32), chain(32, 32)), torch.randn(3, 32, 8, 8)
    try:
        library.load("int16")
    except library.Unavailable:
        pytest.skip("this processor has no int16 kernels")
    ours, exact = resnetkit.accelerate(network, precision="int16")(x), network(x)
    assert 1e-5 < (ours - exact).norm() / exact.norm() < 1e-2


# What is left alone


class Doubled(nn.Conv2d):
    def forward(self, x):
        return 2 * super().forward(x)


def with_fewer_inputs(network):
    """Swap the filters, as people do for grey images, and leave `in_channels` stale."""
    network[1][0].weight = nn.Parameter(torch.randn(16, 8, 3, 3))
    network[0].append(nn.Conv2d(16, 8, 1))


@pytest.mark.parametrize(
    "change",
    [
        lambda network: network[1][0].register_forward_hook(lambda _, inputs, output: 2 * output),
        lambda network: network[1][2].register_forward_pre_hook(lambda _, inputs: inputs[0] - 1),
        lambda network: network[1][1].register_full_backward_hook(lambda _, into, out: (-into[0],)),
        lambda network: network[1].__setitem__(0, Doubled(16, 16, 3, padding=1)),
        lambda network: setattr(network[1][2], "forward", torch.tanh),
        lambda network: setattr(network[1][1], "track_running_stats", False),
        lambda network: setattr(network[1][0], "stride", 2),
        lambda network: nn.utils.parametrizations.weight_norm(network[1][0]),
        with_fewer_inputs,
    ],
)
def test_a_change_counts_even_if_it_is_made_after_accelerating(change):
    network, x = with_random_norms(nn.Sequential(chain(), chain(), chain())), maps()
    fast = resnetkit.accelerate(network)
    fast(x)
    change(network)
    eager = copy.deepcopy(network)
    assert_near(step(fast, x), step(eager, x))


def test_hooks_see_the_real_modules_once_and_maps_in_the_usual_layout():
    network, seen = nn.Sequential(chain(), chain()), []
    for part in (network, network[0]):
        part.register_forward_hook(lambda part, _, output: seen.append((part, output.view(-1))))
    fast = resnetkit.accelerate(network)
    fast(maps())
    assert [part for part, _ in seen] == [network[0], fast]


def test_what_the_kernels_cannot_take_is_answered_as_pytorch_answers_it():
    network = chain().eval()
    fast = resnetkit.accelerate(network)
    assert fast(torch.zeros(0, 16, 4, 4)).shape == (0, 16, 4, 4)
    for wrong in (torch.zeros(2, 8, 4, 4), torch.zeros(2, 16, 4, 4, dtype=torch.float64)):
        with pytest.raises(RuntimeError) as expected:
            network(wrong)
        with pytest.raises(RuntimeError) as raised:
            fast(wrong)
        assert str(raised.value) == str(expected.value)
    x = maps().double()
    assert fast.double()(x).equal(network(x))


def test_an_export_has_only_pytorchs_operators():
    network, x = chain().eval(), maps().detach()
    exported = torch.export.export(resnetkit.accelerate(network), (x,)).module()
    assert exported(-x).equal(network(-x))


def test_torch_func_works_and_second_derivatives_are_refused():
    network, x = chain().eval(), maps()
    fast = resnetkit.accelerate(network)
    (expected,) = torch.autograd.grad(network(x).sum(), x)
    assert_near([torch.func.grad(lambda x: fast(x).sum())(x)], [expected])
    with pytest.raises(RuntimeError, match="call the original module"):
        torch.autograd.grad(fast(x).sum(), x, create_graph=True)


def test_autocast_gives_pytorchs_type_and_nearly_its_values():
    module, x = own(scaled_branch), maps()
    with torch.autocast("cpu", torch.bfloat16):
        ours, theirs = resnetkit.accelerate(module.first)(x), module.first(x)
        assert_as_eager(module, x, tolerance=0.2)
    assert ours.dtype == theirs.dtype == torch.bfloat16


# In a training loop


def test_the_two_share_their_state_and_the_original_stays_eager():
    network, x = nn.Sequential(chain(), nn.Dropout(0.5)), maps()
    fast = resnetkit.accelerate(network)
    assert isinstance(fast, nn.Sequential) and type(network) is nn.Sequential
    assert list(map(id, fast.parameters())) == list(map(id, network.parameters()))
    assert fast.state_dict().keys() == network.state_dict().keys()
    network.eval()
    fast.load_state_dict(nn.Sequential(chain()).state_dict(), assign=True)
    with torch.inference_mode(), PyTorchCalls() as calls:
        assert_near([fast(x)], [network(x)])
    assert calls.counts["conv2d"] == 1
    assert not fast.training


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda fast: pickle.loads(pickle.dumps(fast))]
)
def test_a_copy_is_accelerated_and_has_its_own_weights(duplicate):
    fast, x = resnetkit.accelerate(chain().eval()), maps()
    other = duplicate(fast)
    with PyTorchCalls() as calls:
        assert other(x).equal(fast(x))
    assert calls.counts["conv2d"] == 0
    assert other[0].weight is not fast[0].weight


@pytest.mark.parametrize("optimizer_type", [torch.optim.SGD, torch.optim.RMSprop])
def test_accumulated_steps_with_frozen_layers_follow_eager_training(optimizer_type):
    network = own(scaled_branch)
    network.first.requires_grad_(False).eval()
    network.second[0].bias = None  # its gradient is only noise, which RMSprop would magnify
    eager, batches = (
        copy.deepcopy(network),
        [torch.randn(size, 16, 8, 8) for size in (3, 5, 2, 4, 1, 3)],
    )
    start = nn.utils.parameters_to_vector(eager.parameters())
    moves = []
    for module in (resnetkit.accelerate(network), eager):
        optimizer = optimizer_type(module.parameters(), lr=0.01, momentum=0.9)
        for number, batch in enumerate(batches, 1):
            module(batch).square().mean().backward()
            if number % 2 == 0:
                optimizer.step()
                optimizer.zero_grad()
        moves.append([nn.utils.parameters_to_vector(module.parameters()) - start])
    assert_near(*moves, tolerance=1e-2)


DISTRIBUTED = """
import copy, gc, sys, torch, resnetkit
import torch.distributed.nn  # imported later, it would keep the group alive
from torch import distributed, nn

rank = int(sys.argv[1])
distributed.init_process_group("gloo", "file://" + sys.argv[2], rank=rank, world_size=2)
torch.manual_seed(0)
network = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 3))
results = []
for module in (resnetkit.accelerate(copy.deepcopy(network)), network):
    parallel = nn.parallel.DistributedDataParallel(module)
    optimizer = torch.optim.SGD(parallel.parameters(), lr=0.1)
    torch.manual_seed(rank)
    for _ in range(3):
        optimizer.zero_grad()
        with parallel.no_sync():
            parallel(torch.randn(4, 3, 9, 9)).square().mean().backward()
        parallel(torch.randn(4, 3, 9, 9)).square().mean().backward()
        optimizer.step()
    results.append(nn.utils.parameters_to_vector(module.parameters()).detach())
torch.save(results, f"{rank}.pt")
del parallel  # the threads of a group that is still referred to can abort the exit
gc.collect()
distributed.destroy_process_group()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_two_processes_train_as_they_do_in_eager_pytorch(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    for process in [python("-c", DISTRIBUTED, rank, Path("store").resolve()) for rank in (0, 1)]:
        finished(process)
    (ours, eager), (other_rank, _) = torch.load("0.pt"), torch.load("1.pt")
    assert ours.equal(other_rank)
    assert not ours.equal(eager)  # or the kernels did not run
    assert_near([ours], [eager], tolerance=1e-5)


def test_mistakes_are_refused_and_missing_kernels_are_a_warning(monkeypatch):
    with pytest.raises(resnetkit.ResnetkitError, match="Build the network first"):
        resnetkit.accelerate(torchvision.models.resnet18)
    with pytest.raises(resnetkit.ResnetkitError, match="then wrap the result"):
        resnetkit.accelerate(nn.DataParallel(chain()))
    with pytest.raises(resnetkit.ResnetkitError, match=r"under torch\.autocast"):
        resnetkit.accelerate(chain(), precision="bf16")

    def load(precision):
        raise library.Unavailable("it has no kernels for this processor")

    monkeypatch.setattr(library, "load", load)
    network = chain()
    with pytest.warns(UserWarning, match="no kernels for this processor"):
        assert resnetkit.accelerate(network) is network
