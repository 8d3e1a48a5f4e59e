"""The table of layers for a detector's export that does not store its own."""

from resnetkit.config.card import Card, Detection
from resnetkit.results import Layer
from resnetkit.tasks.arithmetic import Count

COARSEST_STRIDE, MASK_SIDE = 32, 28


def layers(card: Card, masks: bool) -> list[Layer]:
    assert card.detection
    settings, spec, classes, size = (
        card.detection,
        card.spec,
        len(card.classes),
        card.preprocessing.size,
    )
    on_pyramid = settings.design == "pyramid"
    count = Count(
        3, size + (-size % COARSEST_STRIDE if settings.conventions == "torchvision" else 0)
    )
    count.stem(spec)
    maps = []
    for index in range(len(spec.blocks) - (not on_pyramid)):
        count.stage(spec, index)
        maps.append((count.channels, count.side))
    maps = maps[-settings.pyramid_stages if on_pyramid else -1 :]
    for channels, side in maps if on_pyramid else ():
        count.channels, count.side = channels, side
        count.conv(settings.channels, 1, per_output=1)
        count.conv(settings.channels, 3, per_output=1)
    channels, sides = count.channels, [side for _, side in maps]
    count.end_row("shared", [channels, sides[0], sides[0]])

    sides += [-(-sides[-1] // 2)] * (settings.levels == 5)
    cells, anchors = (
        sum(side**2 for side in sides),
        len(settings.anchor_sizes) // len(sides) * len(settings.anchor_ratios),
    )
    for _ in range(settings.rpn_convs):
        count.dense(9 * channels, channels, cells)
    count.dense(channels, 5 * anchors, cells)  # a score and four deltas
    count.end_row("rpn", [cells * anchors, 4])

    count.side = settings.region_size
    if on_pyramid:
        _box_head(count, settings)
    else:
        count.stage(spec, len(spec.blocks) - 1)
        count.tail(spec)
    count.macs *= 1 + settings.context
    count.dense(count.channels * (1 + settings.context), 5 * classes + settings.unused_scores + 1)
    count.macs *= settings.proposals
    count.end_row("regions", [settings.proposals] * (settings.proposals > 1) + [classes, 4])

    if masks:
        count.channels, count.side = channels, MASK_SIDE // 2
        for _ in range(settings.mask_convs):
            count.conv(settings.channels, 3, per_output=1)
        count.conv(
            settings.channels, 2, per_output=1
        )  # the transposed one, which costs by its input's side
        count.side = MASK_SIDE
        count.conv(classes if settings.class_masks else 1, 1, per_output=1)
        count.end_row("mask", [MASK_SIDE, MASK_SIDE])
    return count.rows


def _box_head(count: Count, settings: Detection) -> None:
    for _ in range(settings.box_convs):
        count.conv(count.channels, 3, per_output=1)
    count.channels, count.side = count.channels * count.side**2, 1
    for _ in range(settings.box_linears):
        count.conv(4 * settings.channels, 1, per_output=1)
