"""What the function of a `BatchLoss` takes from the step that made it.

Only one piece's function is called, so whatever it refers to must be the same for every piece.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from abreast import tree
from abreast.errors import SetupError
from abreast.update.watch.holdings import holdings
from abreast.update.watch.samples import differ, sample

DEPTH, WIDTH = 3, 64
"""How far containers and functions inside functions are searched."""
SAMPLED = 256
"""How many of a tensor's values are compared."""
Fingerprints = dict[str, tuple[float, ...]]
DIFFERS = (
    "The function of a BatchLoss uses `{}` from the step, which differs between the pieces of a batch, so only one "
    "piece's counts. Pass it as a value, to get it for the whole batch: BatchLoss(fn, ..., value). The batch's number "
    "of samples is abreast.position().batch_size."
)


def referenced(value: Any, name: str = "", depth: int = 0) -> Iterator[tuple[str, Tensor | float]]:
    """The tensors and numbers that the function `value` holds, by the names of its variables."""
    inner: dict[str, Any] = {}
    if isinstance(value, (Tensor, int, float)):
        yield name, value
    elif isinstance(value, functools.partial):
        inner = {"": value.func, **{f"argument {k + 1}": arg for k, arg in enumerate(value.args)}, **value.keywords}
    elif inspect.isfunction(value):
        code, defaults = value.__code__, value.__defaults__ or ()
        inner = dict(zip(reversed(code.co_varnames[: code.co_argcount]), reversed(defaults), strict=False))
        inner.update(value.__kwdefaults__ or {})
        for variable, cell in zip(code.co_freevars, value.__closure__ or (), strict=True):
            with suppress(ValueError):  # the variable has no value yet
                inner[variable] = cell.cell_contents
    elif isinstance(value, (Mapping, list, tuple)) and len(value) <= WIDTH:
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        inner = {f"{name}[{key!r}]": item for key, item in items if isinstance(item, (Tensor, Mapping, list, tuple))}
    for key, item in inner.items() if depth < DEPTH else ():
        yield from referenced(item, key, depth + 1)


def holds_graph(fn: Callable[..., Any]) -> bool:
    return any(isinstance(value, Tensor) and value.requires_grad for _, value in referenced(fn))


def fingerprints(fn: Callable[..., Any], tensors: bool) -> Fingerprints:
    """The numbers that `fn` holds. With `tensors`, which takes host syncs, also the tensors that it can reach."""
    found: Fingerprints = {name: (value,) for name, value in referenced(fn) if not isinstance(value, Tensor)}
    for name, tensor in _reachable(fn).items() if tensors else ():
        found[name] = (*tensor.shape, *sample(tensor, SAMPLED))
    return found


def _reachable(fn: Callable[..., Any]) -> dict[str, Tensor]:
    """They include what the piece's forward pass has left in a layer's attributes, such as an auxiliary loss."""
    return {name: value for name, value in holdings({"fn": fn}).items() if isinstance(value, Tensor)}


def differing(pieces: Sequence[Fingerprints]) -> set[str]:
    first = pieces[0]
    return {name for other in pieces[1:] for name in first.keys() & other.keys() if differ([first[name], other[name]])}


def warning_for(fn: Callable[..., Any], names: set[str]) -> str | None:
    """For a number among `names`. Whether the loss depends on it cannot be seen, as it can for a tensor."""
    numbers = [name for name, value in referenced(fn) if name in names and not isinstance(value, Tensor)]
    return DIFFERS.format(numbers[0]) if numbers else None


class RefusingUse(TorchFunctionMode):
    """Refuses a computation with those of `fn`'s variables that are in `names`. A look at a tensor's device is none."""

    def __init__(self, fn: Callable[..., Any], names: set[str]) -> None:
        super().__init__()
        self._names = {id(value): name for name, value in _reachable(fn).items() if name in names}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        only_looks = name in ("size", "dim", "is_floating_point") or (
            name == "__get__" and not tree.tensors(function(*args))
        )
        if not (only_looks or name.startswith("new") or name.endswith("_like")):
            for tensor in tree.tensors(args[:1] if name in ("to", "type_as") else (args, kwargs)):
                if id(tensor) in self._names:
                    raise SetupError(DIFFERS.format(self._names[id(tensor)]))
        return function(*args, **(kwargs or {}))
