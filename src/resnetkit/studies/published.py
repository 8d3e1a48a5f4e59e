"""The papers' own errors, in percent, by our architecture names."""

from resnetkit.config import architectures

TABLE_2 = {"plain18": 27.94, "resnet18-a": 27.88, "plain34": 28.54, "resnet34-a": 25.03}
TABLE_3 = {"plain34": 28.54, "resnet34-a": 25.03, "resnet34-b": 24.52, "resnet34-c": 24.19}
TABLE_3_DEEP = {"resnet50": 22.85, "resnet101": 21.75, "resnet152": 21.43}
TABLE_6 = {
    **{
        "cifar-resnet20": 8.75,
        "cifar-resnet32": 7.51,
        "cifar-resnet44": 7.17,
        "cifar-resnet56": 6.97,
    },
    **{"cifar-resnet110": 6.61, "cifar-resnet1202": 7.93, "cifar-highway32": 8.80},
}
# From "Identity Mappings in Deep Residual Networks".
UNITS_CIFAR = {
    **{
        "cifar-resnet110": 6.61,
        "cifar-preact110": 6.37,
        "cifar-resnet164-bottleneck": 5.93,
        "cifar-preact164": 5.46,
    },
    **{"cifar-resnet1001-bottleneck": 7.61, "cifar-preact1001": 4.92},
}
UNITS_IMAGENET = {"resnet152": 21.3, "preact152": 21.1, "resnet200": 21.8, "preact200": 20.7}
SOURCES = {
    "Table 6": TABLE_6,
    "Table 2": TABLE_2,
    "Table 3": TABLE_3 | TABLE_3_DEEP,
    "Identity Mappings": UNITS_CIFAR,
    "Identity Mappings, one 320 px crop": UNITS_IMAGENET,
}

# What each study's page quotes: a sentence, and any errors that go under it.
SHOWN: dict[str, dict[str, dict[str, float]]] = {
    "degradation": {
        "Table 6, test error on CIFAR-10. At 110 layers it is the mean of five runs, and the highway network is "
        "Srivastava's, of 1.25 million parameters. Plain networks appear only as curves, and plain-110 stays "
        "over 60%.": TABLE_6,
        "Table 2, ten-crop top-1 error on ImageNet.": TABLE_2,
    },
    "shortcuts": {
        "Table 3, ten-crop top-1 error on ImageNet. The paper does not try B or C on CIFAR-10.": TABLE_3
    },
    "responses": {
        "Figure 7 has only curves. ResNets respond less than plain networks, and less with depth.": {}
    },
    "gradients": {
        "Section 4.1 gives no figure. It reports that plain networks with BatchNorm keep healthy norms.": {}
    },
    "activation": {
        "Test error on CIFAR-10, the median of five runs.": UNITS_CIFAR,
        "Top-1 error on ImageNet, from one 320 px crop.": UNITS_IMAGENET,
    },
}
SHOWN["figures"] = SHOWN["degradation"] | SHOWN["responses"]


def error(name: str) -> tuple[float | None, str | None]:
    """As a fraction, with its source."""
    for source, errors in SOURCES.items():
        for known, percent in errors.items():
            if architectures.parse(known).layout == architectures.parse(name).layout:
                return round(percent / 100, 4), source
    return None, None
