"""The errors that the papers report, in percent, under our names for the architectures."""

from resnetkit.config import architectures

# From "Deep Residual Learning for Image Recognition".
TABLE_2 = {"plain18": 27.94, "resnet18-a": 27.88, "plain34": 28.54, "resnet34-a": 25.03}
TABLE_3 = {"plain34": 28.54, "resnet34-a": 25.03, "resnet34-b": 24.52, "resnet34-c": 24.19}
TABLE_3_DEEP = {"resnet50": 22.85, "resnet101": 21.75, "resnet152": 21.43}
TABLE_6 = {
    "cifar-resnet20": 8.75,
    "cifar-resnet32": 7.51,
    "cifar-resnet44": 7.17,
    "cifar-resnet56": 6.97,
    "cifar-resnet110": 6.61,
    "cifar-resnet1202": 7.93,
    "cifar-highway32": 8.80,
}

# From "Identity Mappings in Deep Residual Networks".
UNITS_CIFAR = {
    "cifar-resnet110": 6.61,
    "cifar-preact110": 6.37,
    "cifar-resnet164-bottleneck": 5.93,
    "cifar-preact164": 5.46,
    "cifar-resnet1001-bottleneck": 7.61,
    "cifar-preact1001": 4.92,
}
UNITS_IMAGENET = {"resnet152": 21.3, "preact152": 21.1, "resnet200": 21.8, "preact200": 20.7}

# Where several have a network, the first counts.
SOURCES = {
    "Table 6": TABLE_6,
    "Table 2": TABLE_2,
    "Table 3": TABLE_3 | TABLE_3_DEEP,
    "Identity Mappings": UNITS_CIFAR,
    "Identity Mappings, one 320 px crop": UNITS_IMAGENET,
}


def error_of(architecture: str) -> tuple[float | None, str | None]:
    """Return a network's published error as a fraction, and its source, if it has one."""
    layout = architectures.parse(architecture).layout
    for source, errors in SOURCES.items():
        for name, percent in errors.items():
            if architectures.parse(name).layout == layout:
                return round(percent / 100, 4), source
    return None, None
