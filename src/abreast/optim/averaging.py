"""An exponential moving average of the weights."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim.swa_utils import get_ema_multi_avg_fn

from abreast.optim.gradients import widened


class EMA:
    """Averages the parameters after every step, as torch's AveragedModel does. Buffers are the model's own.

    Args:
        decay: The share of the average that each step keeps, from 0 to below 1.
        evaluate: Whether validation, `evaluate` and `predict` use the average.
    """

    def __init__(self, decay: float = 0.999, *, evaluate: bool = True) -> None:
        if isinstance(decay, bool) or not isinstance(decay, (int, float)) or not 0 <= decay < 1:
            raise ValueError(f"decay must be at least 0 and below 1, not {decay!r}.")
        self.decay, self.evaluate = decay, evaluate
        self.averages: dict[str, Any] = {}
        """Tensors, or what reads them where "fsdp" has left them on the disk."""

    def weights(self) -> dict[str, Tensor]:
        """Returns the averaged parameters by name, for `load_state_dict(..., strict=False)`. Empty before a step."""
        return {name: each if isinstance(each, Tensor) else each.full() for name, each in self.averages.items()}

    @torch.no_grad()
    def update(self, parameters: Mapping[str, Tensor]) -> None:
        by_dtype: dict[torch.dtype, tuple[list[Tensor], list[Tensor]]] = {}
        for name, parameter in parameters.items():
            if (average := self.averages.get(name)) is not None:
                averages, latest = by_dtype.setdefault(average.dtype, ([], []))
                averages.append(average)
                latest.append(parameter.detach().to(average.dtype))
            elif parameter.is_floating_point() or parameter.is_complex():
                self.averages[name] = widened(parameter.detach()).clone()  # half precision would round updates away
        for averages, latest in by_dtype.values():
            get_ema_multi_avg_fn(self.decay)(averages, latest, None)

    @contextmanager
    def applied(self, parameters: Mapping[str, Tensor]) -> Iterator[None]:
        originals = {name: parameters[name].detach().clone() for name in self.averages}
        try:
            _assign(parameters, self.averages)
            yield
        finally:
            _assign(parameters, originals)


@torch.no_grad()
def _assign(parameters: Mapping[str, Tensor], values: Mapping[str, Tensor]) -> None:
    for name, value in values.items():
        parameters[name].copy_(value)
