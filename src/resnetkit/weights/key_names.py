"""How libraries name a ResNet's tensors, and the rules that turn one naming into another.

Conversion brings every naming to torchvision's, which timm extends to the later variants. For
example, our `stages.conv2.0.layers.1.norm.weight` is torchvision's `layer1.0.bn2.weight`.
"""

import re
from collections.abc import Callable

# Pairs of arguments for `re.sub`, which are applied in order.
Rules = tuple[tuple[str, str | Callable[[re.Match[str]], str]], ...]
# timm's stem of three convolutions is one Sequential with ReLUs in it, but for the last BatchNorm.
DEEP_STEM_CONVS = ("conv1.0", "conv1.3", "conv1.6")
DEEP_STEM_NORMS = ("conv1.1", "conv1.4", "bn1")

OURS_TO_TORCHVISION: Rules = (
    (r"^stem\.layer\.conv", "conv1"),
    (r"^stem\.layer\.norm", "bn1"),
    (r"^stem\.layers\.([0-2])\.conv", lambda match: DEEP_STEM_CONVS[int(match[1])]),
    (r"^stem\.layers\.([0-2])\.norm", lambda match: DEEP_STEM_NORMS[int(match[1])]),
    (r"^stages\.conv(\d)", lambda match: f"layer{int(match[1]) - 1}"),
    (r"\.layers\.(\d)\.conv", lambda match: f".conv{int(match[1]) + 1}"),
    (r"\.layers\.(\d)\.norm", lambda match: f".bn{int(match[1]) + 1}"),
    (r"\.shortcut\.conv", ".downsample.0"),
    (r"\.shortcut\.norm", ".downsample.1"),
    (r"\.shortcut\.projection\.conv", ".downsample.1"),
    (r"\.shortcut\.projection\.norm", ".downsample.2"),
    (r"\.se\.reduce", ".se.fc1"),
    (r"\.se\.expand", ".se.fc2"),
    (r"^head\.", ""),
)

# In the shortcut of ResNet-D's first stage, timm numbers an Identity where the other stages pool.
# We and mmpretrain have none.
COUNT_FIRST_POOL: Rules = (
    (r"^(layer1\.0\.downsample)\.([01])", lambda match: f"{match[1]}.{int(match[2]) + 1}"),
)
SKIP_FIRST_POOL: Rules = (
    (r"^(layer1\.0\.downsample)\.([12])", lambda match: f"{match[1]}.{int(match[2]) - 1}"),
)

# timm builds CLIP's networks from other parts than its ResNet, with names of their own.
CLIP_CONVS = ("conv1_1x1", "conv2_kxk", "conv3_1x1")
OURS_TO_CLIP: Rules = (
    (r"^stem\.layers\.(\d)", lambda match: f"stem.conv{int(match[1]) + 1}"),
    (r"^stages\.conv(\d)", lambda match: f"stages.{int(match[1]) - 2}"),
    (r"\.layers\.(\d)", lambda match: f".{CLIP_CONVS[int(match[1])]}"),
    (r"\.shortcut(\.projection)?\.", ".shortcut.conv."),
    (r"\.norm\.", ".bn."),
)
OURS_TO_CLIP_ATTENTION: Rules = ((r"^head\.attention", "head"), (r"^head\.fc", "head.proj"))
CLIP_TO_TORCHVISION: Rules = (
    (r"^stem\.conv([1-3])\.conv", lambda match: DEEP_STEM_CONVS[int(match[1]) - 1]),
    (r"^stem\.conv([1-3])\.bn", lambda match: DEEP_STEM_NORMS[int(match[1]) - 1]),
    (r"^stages\.(\d)", lambda match: f"layer{int(match[1]) + 1}"),
    (r"\.conv(\d)_(?:1x1|kxk)\.(conv|bn)", r".\2\1"),
    (r"\.shortcut\.conv\.conv", ".downsample.1"),
    (r"\.shortcut\.conv\.bn", ".downsample.2"),
    (r"^head\.(?=[qkv]\.|pos_embed)", "attention."),
)

OTHERS_TO_TORCHVISION: Rules = (
    # transformers
    (r"^embedder\.embedder\.convolution", "conv1"),
    (r"^embedder\.embedder\.normalization", "bn1"),
    (r"^encoder\.stages\.(\d)\.layers", lambda match: f"layer{int(match[1]) + 1}"),
    (r"\.layer\.(\d)\.convolution", lambda match: f".conv{int(match[1]) + 1}"),
    (r"\.layer\.(\d)\.normalization", lambda match: f".bn{int(match[1]) + 1}"),
    (r"\.shortcut\.convolution", ".downsample.0"),
    (r"\.shortcut\.normalization", ".downsample.1"),
    # mmpretrain
    (r"^stem\.([0-2])\.conv", lambda match: DEEP_STEM_CONVS[int(match[1])]),
    (r"^stem\.([0-2])\.bn", lambda match: DEEP_STEM_NORMS[int(match[1])]),
    (r"\.se_layer\.conv(\d)\.conv", r".se.fc\1"),
    # akamaster's and kuangliu's CIFAR repositories, and networks written by hand
    (r"\.(shortcut|identity_downsample)\.(\d)", r".downsample.\2"),
    (r"^(stem|layer0)\.0\.", "conv1."),
    (r"^(stem|layer0)\.1\.", "bn1."),
)


def translate(key: str, rules: Rules) -> str:
    """Return a tensor's name after applying `rules` to it."""
    for pattern, replacement in rules:
        key = re.sub(pattern, replacement, key)
    return key


def torchvision_name(our_key: str) -> str:
    """Return torchvision's name for one of our network's tensors."""
    return translate(our_key, OURS_TO_TORCHVISION)


def words(name: str) -> set[str]:
    """Return the words of a name in lower case: `module.emaModel_2` has module, ema and model."""
    return {word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)}
