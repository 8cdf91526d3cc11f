"""First values for a model that was built on the meta device, one part at a time so that it is never whole."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from abreast._torch import own_buffers, own_parameters
from abreast.errors import SetupError
from abreast.hugging_face import adapter_layers
from abreast.output import BUILDING
from abreast.placement import like
from abreast.rng import preserved, seed_all
from abreast.strategies import adapters

Init = Callable[[nn.Module], object]
Slot = tuple[nn.Module, str]


def slots_of(module: nn.Module) -> dict[Tensor, list[Slot]]:
    """Where each parameter and buffer is kept. A tied one has several places."""
    slots: dict[Tensor, list[Slot]] = {}
    for layer in module.modules():
        for name, tensor in (*own_parameters(layer).items(), *own_buffers(layer).items()):
            if tensor is not None:
                slots.setdefault(tensor, []).append((layer, name))
    return slots


def first_values(
    module: nn.Module, parts: Sequence[nn.Module], init: Init | None, seed: int, loaded: Container[Tensor] | None
) -> Iterator[tuple[Tensor, Tensor]]:
    """Each meta tensor with a value on the CPU. `parts`, inner ones first, and then the rest are made in turn.

    A module's turn sets only the present part's tensors, since writing to the others, still meta, does nothing.
    Those that are `loaded` from pretrained weights are left out, and `init` then adds to the layers' own ways.
    """
    slots = slots_of(module)
    waiting = {tensor: places[0] for tensor, places in slots.items() if tensor.is_meta}  # a tie's first owner sets it
    waiting = {tensor: place for tensor, place in waiting.items() if tensor not in (loaded or ())}
    if not waiting:
        return
    turns = list(_turns(module, None, set())) if init is None or loaded is not None else []
    if init is None:
        adapters.refuse_unknown(module, waiting.__contains__)
    if turns:  # what transformers or torch would make of an adapter's layers is not what peft makes
        added = adapter_layers(module)
        turns = [*(turn for turn in turns if turn[0] not in added), *adapters.resets(module).items()]
    turns += [(layer, init) for layer in _children_first(module, set())] if init else []

    for number, part in enumerate([*parts, module]):
        inside = set(part.modules())
        now = {tensor: waiting.pop(tensor) for tensor, (layer, _) in list(waiting.items()) if layer in inside}
        if not now:
            continue
        owners = {layer for layer, _ in now.values()}
        # A module above several parts must not draw the same numbers for each.
        seeded = [
            (layer, function, (seed, BUILDING, index, 0 if layer in inside else number + 1))
            for index, (layer, function) in enumerate(turns)
            if not owners.isdisjoint(layer.modules())
        ]
        values = _take_turns(slots, now, seeded, 0)
        # A boolean or a narrow integer has no value to spare. One that nothing sets comes out as it went in.
        unsure = {tensor: place for tensor, place in now.items() if loaded is not None and not _blank(tensor)}
        again = _take_turns(slots, now, seeded, 1) if unsure else {}
        for tensor, value in values.items():
            if _is_blank(value) or (tensor in unsure and not torch.equal(value, again[tensor])):
                raise _nothing_set(module, now[tensor])
            yield tensor, value.to(tensor.dtype)


def _take_turns(
    slots: Mapping[Tensor, list[Slot]],
    now: Mapping[Tensor, Slot],
    turns: Sequence[tuple[nn.Module, Init, tuple[int, ...]]],
    spare: int,
) -> dict[Tensor, Tensor]:
    """What the `turns` make of the tensors in `now`, which start blank or else as `spare`."""
    # What has values already must keep them.
    hidden = [(tensor, place) for tensor, places in slots.items() if not tensor.is_meta for place in places]
    try:
        for tensor, (layer, name) in hidden:
            setattr(layer, name, like(tensor, torch.empty_like(tensor, device="meta")))
        for tensor, (layer, name) in now.items():
            setattr(layer, name, like(tensor, torch.full_like(tensor, _blank(tensor) or spare, device="cpu")))
        with preserved(), torch.no_grad(), torch.device("cpu"):
            for layer, function, path in turns:
                seed_all(*path)
                function(layer)
        return {tensor: getattr(layer, name).detach() for tensor, (layer, name) in now.items()}
    finally:
        for tensor, places in slots.items():
            for layer, name in places:
                if getattr(layer, name) is not tensor:
                    setattr(layer, name, tensor)


def _children_first(module: nn.Module, seen: set[nn.Module]) -> Iterator[nn.Module]:
    seen.add(module)
    for child in module.children():
        if child not in seen:
            yield from _children_first(child, seen)
    yield module


def _turns(module: nn.Module, inherited: Any, seen: set[nn.Module]) -> Iterator[tuple[nn.Module, Init]]:
    """Each module, after its children, with its own function that sets its tensors."""
    seen.add(module)
    inherited = getattr(module, "_init_weights", inherited)  # transformers' models set each of their modules this way
    for child in module.children():
        if child not in seen:
            yield from _turns(child, inherited, seen)
    if hasattr(getattr(inherited, "__self__", None), "from_pretrained"):
        yield module, inherited
    elif reset := getattr(type(module), "reset_parameters", None) or getattr(type(module), "_reset_parameters", None):
        yield module, reset


def _blank(tensor: Tensor) -> Any:
    """A value by which a tensor that nothing has set can be told, where the dtype has one to spare."""
    if tensor.is_floating_point() or tensor.is_complex():
        return torch.nan
    return torch.iinfo(tensor.dtype).min if tensor.dtype in (torch.int32, torch.int64) else 0


def _is_blank(value: Tensor) -> bool:
    blank = _blank(value)
    return value.is_meta or bool(blank and (value.isnan() if blank is torch.nan else value == blank).any())


def _nothing_set(module: nn.Module, slot: Slot) -> SetupError:
    layer, name = slot
    path = next(path for path, candidate in module.named_modules() if candidate is layer)
    return SetupError(
        f"The model is on the meta device, and nothing gave {f'{path}.{name}'.lstrip('.')!r} a value. Set it in "
        f"a method {type(layer).__name__}.reset_parameters, or pass FSDP(init=function of a module)."
    )
