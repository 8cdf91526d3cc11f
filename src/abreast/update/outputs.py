"""Joining what the pieces of training or of `predict` gave into one result, in the data's order."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from abreast.comm import World
from abreast.data.concatenate import join, to_host
from abreast.data.order import Order
from abreast.data.pieces import Place, first_row
from abreast.output import Output


class Part(NamedTuple):
    """One piece's result, on the host."""

    batch: int
    place: Place
    size: int
    value: Any


def gather(parts: Sequence[Part], group: World) -> list[Part]:
    """Collective. All ranks' parts that have a value, in the order of their first samples."""
    found = [part for part in parts if part.value is not None]
    if group.size > 1:
        found = [part for ranks_parts in group.all_gather_object(found) for part in ranks_parts]
    return sorted(found, key=lambda part: (part.batch, first_row(part.place)))


def joined(parts: Sequence[Part], subject: str, known: dict[str, Any] | None = None) -> Any:
    """`subject` names the values in an error. `known` keeps what earlier batches showed of their layout."""
    if not parts:
        return None
    order = Order([(part.batch, part.place) for part in parts], subject, known)
    return join([part.value for part in parts], [part.size for part in parts], order, subject)


def keep_predictions(kept: dict[int, Part], output: Output, place: Place, size: int) -> None:
    """A piece may run twice for a BatchLoss, and is kept once."""
    values = (output.preds, output.target, output.extra)
    if first_row(place) not in kept and any(value is not None for value in values):
        kept[first_row(place)] = Part(0, place, size, tuple(map(to_host, values)))


def whole_output(kept: dict[int, Part], group: World, known: dict[str, Any]) -> Output:
    """Collective. The predictions of a training batch."""
    parts = gather(list(kept.values()), group)
    fields = {
        name: joined(
            [part._replace(value=part.value[k]) for part in parts], f"Output.{name} has", known.setdefault(name, {})
        )
        for k, name in enumerate(("preds", "target", "extra"))
    }
    return Output(None, **fields)
