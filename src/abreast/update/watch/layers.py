"""Layers whose result depends on how a batch is cut. That matters only if the step runs them.

The function of a BatchLoss gets the whole batch and its own seed, so a layer that only it runs is exact.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from abreast import _torch
from abreast.update import checks


class CutLayers:
    """Those of a run whose pieces depend on the process count."""

    def __init__(self, module: nn.Module, device: torch.device, compiles: bool, warned_of_dropout: bool) -> None:
        self._device, self._compiles = device, compiles
        layers = [(name, layer) for name, layer in module.named_modules() if layer.training]
        self._mixing = {name: layer for name, layer in layers if checks.mixes(layer)}
        self._random = [name for name, layer in layers if checks.drops(layer)]
        self._quantising = {name: m for name, m in layers if hasattr(m, "fake_quant_enabled") and "weight" not in name}
        if warned_of_dropout and self._random:
            self._mixing, self._random, self._quantising = {}, [], {}
        self.used: set[str] = set()
        """The names of those that the step may have run."""
        self._assumed = False

    def assume_all_used(self) -> None:
        """A layer that has not run yet may do so after the watch is over."""
        self._assumed = True

    @contextmanager
    def call(self) -> Iterator[None]:
        """Around one call of the step. Where it cannot be told whether a layer ran, it counts as having run."""
        layers = {name: layer for name, layer in (self._mixing | self._quantising).items() if name not in self.used}
        # Much dropout is a function call, which no hook sees.
        draws = self._generators() if self._random and self._random[0] not in self.used else None
        counts = {name: self._count(layer) for name, layer in layers.items()}
        with ExitStack() as hooks:
            for name, layer in layers.items():
                if not (self._compiles or _torch.has_compiled()):  # a hook would make it compile again
                    hooks.enter_context(layer.register_forward_pre_hook(lambda *_, name=name: self.used.add(name)))
                elif counts[name] is None:
                    self.used.add(name)
            yield
        self.used.update(name for name, layer in layers.items() if self._count(layer) != counts[name])
        if draws is not None and (self._device.type == "xla" or draws != self._generators()):
            self.used.update(self._random)

    def _count(self, layer: nn.Module) -> Any:
        """What changes whenever one of torch's own BatchNorm layers runs, compiled or not."""
        count = getattr(layer, "num_batches_tracked", None)
        if count is None or type(layer).forward is not _torch.BatchNorm.forward or not layer.track_running_stats:
            return None
        return _torch.version(count), None if self._device.type == "xla" else count.item()

    def _generators(self) -> list[bytes]:
        states = [torch.get_rng_state()]
        if self._device.type not in ("cpu", "xla"):
            states.append(torch.get_device_module(self._device).get_rng_state(self._device))
        return [state.numpy().tobytes() for state in states]

    def fault(self, ranks: Sequence[set[str]], draws: bool, remedy: str) -> str | None:
        """A warning, from what all ranks have used, and whether the step `draws` random numbers in any way."""
        # sync_batchnorm and a micro_batch_size do not go together, so it is offered only where nothing needs the size.
        only_mixes = not (draws or self._random or self._quantising)
        statistics = ". That gives one result on any number of processes, with each piece's statistics"
        statistics += ". For the whole batch's, as in a plain loop, use abreast.sync_batchnorm instead" * only_mixes
        kinds = (
            (self._mixing, "mixes the samples of a piece", statistics),
            (self._random, "draws random numbers", ""),
            (self._quantising, "quantises each piece by that piece's range", ""),
        )
        for names, does, other_remedy in kinds:
            if used := [name for name in names if any(name in each for each in ranks)]:
                return (
                    f"The layer {used[0]!r} {does}, and batches are cut into one piece per process, so the result "
                    f"depends on the process count. {remedy}{other_remedy}."
                )
        for names, does, other_remedy in kinds if self._assumed else ():
            if names:
                return (
                    f"The layer {next(iter(names))!r} {does} if the step runs it, which it has not done yet. "
                    "Batches are cut into one piece per process, so the result would then depend on the process "
                    f"count. {remedy}{other_remedy}. If the layer never runs, remove it."
                )
        return None
