"""The table of layers for a classifier's export that does not store its own."""

from resnetkit.config.card import Card
from resnetkit.results import Layer
from resnetkit.tasks.arithmetic import Count


def layers(card: Card) -> list[Layer]:
    count, spec, classes = Count(3, card.preprocessing.size), card.spec, len(card.classes)
    count.stem(spec)
    count.end_row("conv1")
    for index in range(len(spec.blocks)):
        count.stage(spec, index)
        count.end_row(f"conv{index + 2}")
    earlier_channels = sum(row.shape[0] for row in count.rows[1:-1])
    if name := count.tail(spec):
        count.end_row(name)
    count.dense(count.channels, classes)
    count.end_row("fc", [classes])
    if card.intermediate_head:
        count.dense(2 * earlier_channels, classes)
        count.end_row("intermediate", [classes])
    return count.rows
