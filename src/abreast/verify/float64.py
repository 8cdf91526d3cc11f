"""Running a step wholly in float64, where rounding can be told from a real difference at a glance."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from abreast.tree import map_leaves

_WIDER = {
    **dict.fromkeys((torch.float32, torch.float16, torch.bfloat16), torch.float64),
    torch.complex64: torch.complex128,
}
_CASTS = {"float": "double", "half": "double", "bfloat16": "double", "cfloat": "cdouble"}


@contextmanager
def float64_by_default() -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


class Widening(TorchFunctionMode):
    """The model and the batch are cast already. This casts what the step brings along, such as class weights."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in _CASTS and func is getattr(Tensor, name):
            func = getattr(Tensor, _CASTS[name])
        elif name != "view" and "out" not in kwargs and _mixed((*args, *kwargs.values())):
            in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
            rest, kwargs = map_leaves(_widened, (args[in_place:], kwargs))
            args = (*args[:in_place], *rest)
        return func(*args, **kwargs)


def _mixed(values: tuple[Any, ...]) -> bool:
    """Whether a float64 or complex128 tensor meets a narrower one, or a narrower dtype."""
    found = [each for value in values for each in (value if isinstance(value, (list, tuple)) else (value,))]
    dtypes = {each.dtype for each in found if isinstance(each, Tensor)}
    named = (each for each in found if isinstance(each, torch.dtype))
    return not dtypes.isdisjoint(_WIDER.values()) and not dtypes.union(named).isdisjoint(_WIDER)


def _widened(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.to(_WIDER[value.dtype]) if value.dtype in _WIDER else value
    return _WIDER.get(value, value) if isinstance(value, torch.dtype) else value
