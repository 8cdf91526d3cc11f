"""Telling a tensor that is trained beside the model, such as SAC's temperature, from a parameter of another model."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from abreast.errors import SetupError
from abreast.optim.gradients import parameters_of
from abreast.references import tensors_used_by

Steps = Collection[Callable[..., Any]]


def check_ownership(optimizers: Mapping[str, Optimizer], module: nn.Module, steps: Steps) -> None:
    """Refuses an optimizer that was built on another model, such as the one that `module` is a copy of."""
    for name, optimizer in optimizers.items():
        if len(foreign_parameters(optimizer, module, steps)) == len(parameters_of(optimizer)):
            raise SetupError(
                f"The optimizer{f' {name!r}' if name else ''} holds none of the model's parameters. Build it from "
                "this model's parameters(), after any copy of the model. If it is meant to train something else, pass "
                "a dict of models that includes that module, or nn.ParameterList([parameter]) for a lone parameter."
            )


def foreign_parameters(optimizer: Optimizer, module: nn.Module, steps: Steps) -> list[Tensor]:
    """Those that the optimizer holds, that are not the model's, and that nothing shows to stand alone on purpose."""
    owned = set(map(id, module.parameters()))
    if not (outside := [each for each in parameters_of(optimizer) if id(each) not in owned]):
        return []
    used = set(map(id, tensors_used_by(*steps)))
    # A plain tensor is no layer's parameter, but it may be a clone of one, as in hand-made master weights.
    trained = [each for each in module.parameters() if each.requires_grad]
    cloned = _shapes(outside) in (_shapes(module.parameters()), _shapes(trained))
    return [
        each
        for each in outside
        if id(each) not in used and (isinstance(each, nn.Parameter) or cloned or not each.requires_grad)
    ]


def _shapes(tensors: Iterable[Tensor]) -> list[tuple[int, ...]]:
    return sorted(tuple(each.shape) for each in tensors if not is_lazy(each))
