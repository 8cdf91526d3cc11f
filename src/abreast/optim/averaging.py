"""An exponential moving average of the weights."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim.swa_utils import get_ema_multi_avg_fn

from abreast.optim.gradients import is_dtensor, widened


class EMA:
    """An exponential moving average of the weights, updated after each optimizer step.

    Args:
        decay: The share of the average that each step keeps, from 0 to below 1.
        evaluate: Whether validation, `evaluate` and `predict` use the average.
        buffers: Whether it also covers the buffers in the model's `state_dict`, such as BatchNorm's running
            statistics. Floating-point buffers are averaged, and others are copied.
        model: The key of one model in a dict of models, or the name of a submodule, or a list of those. Only these
            models are averaged, each after a step of an optimizer that holds its parameters.
        from_initial: Whether the average starts from the weights before the first step, as timm's ModelEmaV2 does.
            By default it starts from those after the first step, as torch's AveragedModel does.

    Example:
        average = abreast.optim.EMA(0.999, buffers=True)
        abreast.Trainer(model, optimizer, step, average=average).fit(loader)
        model.load_state_dict(average.weights(), strict=False)
    """

    def __init__(
        self,
        decay: float = 0.999,
        *,
        evaluate: bool = True,
        buffers: bool = False,
        model: str | Sequence[str] | None = None,
        from_initial: bool = False,
    ) -> None:
        if isinstance(decay, bool) or not isinstance(decay, (int, float)) or not 0 <= decay < 1:
            raise ValueError(f"decay must be at least 0 and below 1, not {decay!r}.")
        for name, flag in (("buffers", buffers), ("from_initial", from_initial)):
            if not isinstance(flag, bool):
                raise TypeError(f"`{name}` is True or False, not {flag!r}.")
        self.decay, self.evaluate, self.buffers, self.from_initial = decay, evaluate, buffers, from_initial
        self.models = _model_names(model)
        """It is empty if the whole model is averaged."""
        self.averages: dict[str, Any] = {}
        """Tensors, or what reads them where "fsdp" has left them on the disk."""

    def weights(self) -> dict[str, Tensor]:
        """The average as whole tensors, for `load_state_dict(..., strict=False)`.

        Returns:
            The tensors by name, or an empty dict before the first step. In a dict of models, each name starts with
            its model's key and a dot, also with `model=`.
        """
        return {name: each if isinstance(each, Tensor) else each.full() for name, each in self.averages.items()}

    @torch.no_grad()
    def start(self, tensors: Mapping[str, Tensor]) -> None:
        """Called by the Engine. Starts the average of each tensor that has none yet from its present value.

        Args:
            tensors: Parameters and buffers by name.
        """
        for name in self._new(tensors):
            value = tensors[name].detach()
            self.averages[name] = (widened(value) if _is_continuous(value) else value).clone()  # or updates round away

    @torch.no_grad()
    def update(self, tensors: Mapping[str, Tensor], skip: Tensor | None = None) -> None:
        """Called by the Engine after a step.

        Args:
            tensors: The parameters and buffers whose averages move, by name.
            skip: Where the device decides, 1 if the step was skipped and otherwise 0.
        """
        if self.buffers:  # one that has been resized has no past to average
            self.averages = {name: each for name, each in self.averages.items() if _fits(each, tensors.get(name, each))}
        new = self._new(tensors)
        if new and skip is not None and skip.item():  # an average must start from a step that was made
            return
        by_kind: dict[tuple[torch.dtype, bool], tuple[list[Tensor], list[Tensor]]] = {}
        buffers = []
        for name, tensor in tensors.items():
            if (average := self.averages.get(name)) is None:
                continue
            value = tensor.detach().to(average.dtype)
            if not _is_continuous(average):
                average.copy_(value if skip is None else torch.where(skip > 0, average, value))
                continue
            averages, latest = by_kind.setdefault((average.dtype, is_dtensor(average)), ([], []))
            averages.append(average)
            latest.append(value)
            if self.buffers and not isinstance(tensor, nn.Parameter):
                buffers.append((average, value))
        for (dtype, _), (averages, latest) in by_kind.items():
            if skip is None:
                get_ema_multi_avg_fn(self.decay)(averages, latest, None)
                continue
            share = (1 - skip).to(dtype) * (1 - self.decay)
            for average, value in zip(averages, latest, strict=True):
                average.lerp_(value, share)
        for average, value in buffers:  # the -inf of an attention mask would turn to NaN
            average.copy_(torch.where(average.isfinite(), average, value))
        if new:
            self.start(tensors)

    def _new(self, tensors: Mapping[str, Tensor]) -> list[str]:
        return [name for name, each in tensors.items() if name not in self.averages and self._takes(each)]

    def _takes(self, tensor: Tensor) -> bool:
        if is_lazy(tensor):
            return False
        return _is_continuous(tensor) or (self.buffers and not isinstance(tensor, nn.Parameter))

    @contextmanager
    def applied(
        self, tensors: Mapping[str, Tensor], find_again: Callable[[], Mapping[str, Tensor]] | None = None
    ) -> Iterator[None]:
        """Inside, the model has the averaged values.

        Args:
            tensors: The model's parameters and buffers by name.
            find_again: Returns them afterwards, since evaluation may replace a buffer.
        """
        averages = {name: each for name, each in self.averages.items() if _fits(each, tensors.get(name))}
        originals = {name: tensors[name].detach().clone() for name in averages}
        try:
            _assign(tensors, averages)
            yield
        finally:
            _assign(find_again() if find_again else tensors, originals)


def _model_names(model: object) -> list[str]:
    if model is None:
        return []
    names: list[Any] = list(model) if isinstance(model, (list, tuple)) and model else [model]
    for name in names:
        if not (isinstance(name, str) and name):
            given = repr(name) if isinstance(name, (str, list, tuple)) and not name else f"a {type(name).__name__}"
            raise TypeError(
                f'`model` is a key of the dict of models, such as "generator", or a list of keys, not {given}. Leave '
                "it out to average the whole model."
            )
    return sorted(set(names))


def _is_continuous(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _fits(value: Tensor, tensor: Tensor | None) -> bool:
    return tensor is not None and value.shape == tensor.shape


@torch.no_grad()
def _assign(tensors: Mapping[str, Tensor], values: Mapping[str, Tensor]) -> None:
    for name, value in values.items():
        if not _fits(value, tensor := tensors.get(name)) or tensor is None:
            continue
        # A constant buffer is not written to: it may be an expanded view, and a write would be taken for the step's.
        if isinstance(tensor, nn.Parameter) or not torch.equal(tensor, value.to(tensor.dtype)):
            tensor.copy_(value)
