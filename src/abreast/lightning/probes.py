"""Running the step on made-up pieces, in a way that leaves no trace."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from abreast.lightning.attributes import same
from abreast.lightning.joining import RANDOM, Verdicts, judge
from abreast.lightning.recording import Record, Slices, replacing
from abreast.lightning.trees import cloned, take_rows

MOST_BYTES = 256 << 20
"""A training step may write to buffers and frozen weights. It is not probed if they are too large to set aside."""
MOST_DRAWS = 10_000
"""A step that draws until it gets another number would never end without noise."""


class Probe:
    def __init__(
        self, module: nn.Module, device: torch.device, run: Callable[[Any, list[int]], Record], tolerance: float
    ) -> None:
        """`run` takes a piece and the places of its rows."""
        self._module, self._device, self._run, self._tolerance = module, device, run, tolerance

    def __call__(self, training: bool, data: Any, size: int, rows: list[int], cut: int) -> Verdicts | str:
        """Compares these `rows` of a piece of `size` with their parts before and after the `cut`, or says why not."""
        attempts = [(rows, cut, False)]
        if cut == 1 or len(rows) - cut == 1:  # the step may need two samples
            attempts.append(([*rows, *[rows[-1]] * (max(5, cut + 2) - len(rows))], max(2, cut), False))
        if training and len(rows) <= max(size, 3):
            attempts += [(each, place, True) for each, place, _ in attempts]
        for attempt in attempts:
            try:
                verdicts = self._judge(training, data, size, *attempt)
            except _TooLarge:
                return "its buffers and frozen weights are too large to set aside"
            except LookupError as error:
                reason = f"it raised {error!r:.200}" if error.args else "its batch has no clear axis of samples"
            except Exception as error:  # the step has run on the real piece, so only these made-up ones will not do
                reason = f"on a part of a piece it raised {error!r:.200}"
            else:
                if any(RANDOM in wrong for wrong in verdicts.values()):
                    with suppress(Exception):
                        return self._judge(training, data, size, *attempt, _NoNoise)
                return verdicts
        return reason

    def longest_slice(self, training: bool, data: Any, size: int, limit: int) -> int:
        """The largest `k` below the `limit` with which the step takes `x[:k]` of this piece, or 0."""
        slices, rows = Slices(size, limit), list(range(size))
        with suppress(Exception), _leaving_no_trace(self._module, self._device, training), torch.no_grad():
            piece = take_rows(data, size, rows)
            with slices:
                self._run(piece, rows)
        return max(slices.stops, default=0)

    def _judge(
        self, training: bool, data: Any, size: int, rows: list[int], cut: int, gradients: bool, mode: Any = nullcontext
    ) -> Verdicts:
        records, everything = [], list(range(len(rows)))
        with _leaving_no_trace(self._module, self._device, training) as restore:
            for places in (everything, everything, everything[:cut], everything[cut:]):
                piece = take_rows(data, size, [rows[k] for k in places])
                with torch.set_grad_enabled(gradients), mode():
                    records.append(self._run(piece, places))
                restore()
        return judge(records[0], records[1], records[2:], self._tolerance)


class _TooLarge(Exception):
    pass


class _NoNoise(TorchFunctionMode):
    """Inside, the usual draws give every sample the same number, so that a piece and its parts can be compared."""

    _draws = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if "dropout" in name and args:
            return args[0]
        result = func(*args, **kwargs)
        if name in ("rand", "rand_like", "randn", "randn_like", "normal_", "randint") and result.numel():
            self._draws += 1
            if self._draws > MOST_DRAWS:
                raise RuntimeError
            value = 0.5
            if name == "randint":
                seeded = {"generator": torch.Generator(result.device).manual_seed(0)}
                value = func(*args, **kwargs | seeded).flatten()[0].item()
            result.detach().fill_(value)
        return result


@contextmanager
def _leaving_no_trace(module: nn.Module, device: torch.device, training: bool) -> Iterator[Callable[[], None]]:
    """Inside, dropout is off and BatchNorm uses its statistics. Yields a function that restores the tensors."""
    weights = list(module.parameters()) if training else []
    if sum(each.nbytes for each in (*weights, *module.buffers())) > MOST_BYTES:
        weights = [each for each in weights if not each.requires_grad]  # `fit` warns of a write to the others
        if training and sum(each.nbytes for each in (*weights, *module.buffers())) > MOST_BYTES:
            raise _TooLarge
    buffers = [(layer, name, each) for layer in module.modules() for name, each in layer.named_buffers(recurse=False)]
    # A buffer that is not saved may be a cache, whose size is recorded elsewhere.
    saved = {id(each) for each in module.state_dict(keep_vars=True).values()}
    copies: list[tuple[Tensor, Tensor]] = [(each, cloned(each)) for each in (*weights, *(each for *_, each in buffers))]

    @torch.no_grad()
    def restore() -> None:
        for layer, name, buffer in buffers:
            if (now := getattr(layer, name)) is not buffer and (id(buffer) in saved or now.shape == buffer.shape):
                setattr(layer, name, buffer)
        for live, before in copies:
            if not same(live.detach(), before):
                live.copy_(before)

    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type))
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(restore)
        for layer in module.modules():
            if type(layer).__module__.startswith("torch.nn.") or not any(layer.children()):
                stack.enter_context(replacing(layer, {"training": False} if layer is not module else {}))
        yield restore
