"""A network's parameters and multiply-adds by arithmetic, without torch.

It serves only exports from before they stored their table of layers, so a new architecture needs nothing here.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from resnetkit.config.architectures import BRANCHES, Architecture
from resnetkit.results import Layer

VGG_SIDE, VGG_FEATURES = 7, 4096


@dataclass
class Count:
    """Follows square maps through layers, and adds up what they cost."""

    channels: int
    side: int
    parameters: int = 0
    macs: int = 0
    rows: list[Layer] = field(default_factory=list)

    def end_row(self, name: str, shape: list[int] | None = None) -> None:
        self.rows.append(
            Layer(name, shape or [self.channels, self.side, self.side], self.parameters, self.macs)
        )
        self.parameters = self.macs = 0

    def dense(self, inputs: int, outputs: int, places: int = 1, per_output: int = 1) -> None:
        """A matrix that is applied in some `places`. Each output has a bias (1), a BatchNorm (2) or neither (0)."""
        self.parameters += (inputs + per_output) * outputs
        self.macs += inputs * outputs * places

    def conv(
        self, outputs: int, kernel: int, stride: int = 1, per_output: int = 2, groups: int = 1
    ) -> None:
        self.side = -(-self.side // stride)
        self.dense(self.channels // groups * kernel**2, outputs, self.side**2, per_output)
        self.channels = outputs

    def halve(self) -> None:
        self.side = -(-self.side // 2)

    def stem(self, spec: Architecture) -> None:
        width = spec.widths[0]
        if spec.stem == "whitening":
            self.side -= 1
            self.conv(24, 2, per_output=0)
            return
        layers: dict[str, Sequence[tuple[int, ...]]] = {  # the arguments of `conv`
            "small": [(width, 3)],
            "imagenet": [(width, 7, 2)],
            "deep": [(32, 3, 2), (32, 3), (width, 3)],
            "deep-tiered": [(24, 3, 2), (32, 3), (width, 3)],
            "deep-wide": [(64, 3, 2), (64, 3), (2 * width, 3)],
            "vgg": [(64, 3, 1, 1)] * 2,
        }
        for layer in layers[spec.stem]:
            self.conv(*layer)
        if spec.stem != "small":
            self.halve()

    def stage(self, spec: Architecture, index: int) -> None:
        width = spec.widths[index]
        for position in range(spec.blocks[index]):
            stride = 2 if index and not position else 1
            if spec.unit == "vgg":
                self.conv(width, 3, stride, per_output=1)
            elif spec.unit == "pooled":
                self.side -= self.side % 2
                self.conv(width, 3)
                self.conv(width, 3, 2)
            else:
                self._block(spec, width, stride, first=index == position == 0)

    def tail(self, spec: Architecture) -> str | None:
        """The layers that some networks have before the head, and their name."""
        if spec.unit == "preact":
            self.parameters += 2 * self.channels
            return "norm"
        if spec.unit == "vgg":
            self.halve()
            self.side = max(1, self.side - VGG_SIDE + 1)
            self.conv(VGG_FEATURES, VGG_SIDE, per_output=1)
            self.conv(VGG_FEATURES, 1, per_output=1)
            return "fc6_7"
        return None

    def _block(self, spec: Architecture, width: int, stride: int, first: bool) -> None:
        inputs, preact = self.channels, spec.unit == "preact"
        for (kernel, _, strided), outputs in zip(
            BRANCHES[spec.branch], spec.branch_channels(width), strict=True
        ):
            if spec.unit == "highway" and self.channels == outputs and not (strided and stride > 1):
                self.conv(outputs, kernel, per_output=1)  # the gate
            self.conv(
                outputs, kernel, stride if strided else 1, groups=spec.groups if kernel > 1 else 1
            )
        if preact:  # the last BatchNorm stands before the first convolution instead
            self.parameters += 2 * ((0 if first else inputs) - self.channels)
        if spec.unit == "squeeze-excitation":
            self.dense(self.channels, hidden := max(8, self.channels // 16))
            self.dense(hidden, self.channels)
        reshaped = inputs != self.channels or stride > 1
        if spec.unit != "highway" and (
            spec.shortcut == "c" or (spec.shortcut in ("b", "pooled") and reshaped)
        ):
            self.dense(inputs, self.channels, self.side**2, 0 if preact else 2)
