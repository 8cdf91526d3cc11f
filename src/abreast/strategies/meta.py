"""First values for a model that was built on the meta device, one part at a time so that it is never whole."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from abreast._torch import own_buffers, own_parameters
from abreast.errors import SetupError
from abreast.output import BUILDING
from abreast.placement import like
from abreast.rng import preserved, seed_all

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
    module: nn.Module, parts: Sequence[nn.Module], init: Init | None, seed: int
) -> Iterator[tuple[Tensor, Tensor]]:
    """Each meta tensor with a value on the CPU. `parts`, inner ones first, and then the rest are made in turn.

    A module's turn sets only the present part's tensors, since writing to the others, still meta, does nothing.
    """
    slots = slots_of(module)
    waiting = {tensor: places[0] for tensor, places in slots.items() if tensor.is_meta}  # a tie's first owner sets it
    if not waiting:
        return
    turns = list(_turns(module, init, None, set()))
    for number, part in enumerate([*parts, module]):
        inside = set(part.modules())
        now = {tensor: waiting.pop(tensor) for tensor, (layer, _) in list(waiting.items()) if layer in inside}
        owners = {layer for layer, _ in now.values()}
        # What has values already must keep them.
        hidden = [(tensor, place) for tensor, places in slots.items() if not tensor.is_meta for place in places]
        try:
            for tensor, (layer, name) in hidden:
                setattr(layer, name, like(tensor, torch.empty_like(tensor, device="meta")))
            for tensor, (layer, name) in now.items():
                setattr(layer, name, like(tensor, torch.full_like(tensor, _blank(tensor), device="cpu")))
            with preserved(), torch.no_grad(), torch.device("cpu"):
                for index, (layer, function) in enumerate(turns):
                    if not owners.isdisjoint(layer.modules()):
                        # A module above several parts must not draw the same numbers for each.
                        seed_all(seed, BUILDING, index, 0 if layer in inside else number + 1)
                        function(layer)
            values = {tensor: getattr(layer, name).detach() for tensor, (layer, name) in now.items()}
        finally:
            for tensor, places in slots.items():
                for layer, name in places:
                    if getattr(layer, name) is not tensor:
                        setattr(layer, name, tensor)
        for tensor, value in values.items():
            _check_set(module, now[tensor], value)
            yield tensor, value.to(tensor.dtype)


def _turns(module: nn.Module, init: Init | None, inherited: Any, seen: set[nn.Module]) -> Iterator[tuple[Any, Init]]:
    """Each module, after its children, with the function that sets its tensors."""
    seen.add(module)
    inherited = getattr(module, "_init_weights", inherited)  # transformers' models set each of their modules this way
    for child in module.children():
        if child not in seen:
            yield from _turns(child, init, inherited, seen)
    if init is not None:
        yield module, init
    elif hasattr(getattr(inherited, "__self__", None), "from_pretrained"):
        yield module, inherited
    elif reset := getattr(type(module), "reset_parameters", None) or getattr(type(module), "_reset_parameters", None):
        yield module, reset


def _blank(tensor: Tensor) -> Any:
    """A value by which a tensor that nothing has set can be told, where the dtype has one to spare."""
    if tensor.is_floating_point() or tensor.is_complex():
        return torch.nan
    return torch.iinfo(tensor.dtype).min if tensor.dtype in (torch.int32, torch.int64) else 0


def _check_set(module: nn.Module, slot: Slot, value: Tensor) -> None:
    layer, name = slot
    blank = _blank(value)
    if value.is_meta or (blank and (value.isnan() if blank is torch.nan else value == blank).any()):
        path = next(path for path, candidate in module.named_modules() if candidate is layer)
        raise SetupError(
            f"The model is on the meta device, and nothing gave {f'{path}.{name}'.lstrip('.')!r} a value. Set it in "
            f"a method {type(layer).__name__}.reset_parameters, or pass FSDP(init=function of a module)."
        )
