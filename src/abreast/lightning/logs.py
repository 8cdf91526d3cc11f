"""The rules of `self.log`: its defaults, its names, and its sums over an epoch."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from abreast.errors import SetupError

IN_TRAINING_BATCH = (
    *("on_train_batch_start", "training_step", "on_before_backward", "on_after_backward"),
    *("on_before_optimizer_step", "configure_gradient_clipping", "on_train_batch_end"),
)
IN_EVALUATION_BATCH = tuple(
    hook.format(stage)
    for stage in ("validation", "test")
    for hook in ("on_{}_batch_start", "{}_step", "on_{}_batch_end")
)
AROUND_EPOCH = tuple(
    f"on_{stage}_{when}" for stage in ("train", "validation", "test") for when in ("start", "epoch_start", "epoch_end")
)
REDUCTIONS = {"mean": "mean", "avg": "mean", "sum": "sum", "max": "max", "min": "min"}


class Entry(NamedTuple):
    """One name that one hook logs, and how."""

    hook: str
    name: str
    on_step: bool
    on_epoch: bool
    reduce: str
    to_loggers: bool
    loader: int | None
    """The index among several loaders."""
    suffix: str

    @classmethod
    def of(cls, hook: str | None, loader: int | None, name: str, options: Mapping[str, Any]) -> Entry:
        """`options` are the keywords of `self.log`."""
        if hook is None or hook not in (*IN_TRAINING_BATCH, *IN_EVALUATION_BATCH, *AROUND_EPOCH):
            place = f"in {hook}" if hook else "outside a step or a hook, as in the function of a BatchLoss"
            raise SetupError(f"self.log({name!r}) cannot be called {place}. Log it in a step or an epoch's hook.")
        on_step = hook in IN_TRAINING_BATCH if options["on_step"] is None else options["on_step"]
        on_epoch = hook not in IN_TRAINING_BATCH if options["on_epoch"] is None else options["on_epoch"]
        if not (on_step or on_epoch) or (on_step and hook in AROUND_EPOCH):
            raise SetupError(f"self.log({name!r}) in {hook} has on_step={on_step} and on_epoch={on_epoch}. Change one.")
        reduce = options["reduce_fx"]
        if (reduce := REDUCTIONS.get(str(getattr(reduce, "__name__", reduce)).lower())) is None:
            raise SetupError(f'The reduce_fx of self.log({name!r}) must be "mean", "sum", "max" or "min".')
        suffix = f"/dataloader_idx_{loader}" if loader is not None and options["add_dataloader_idx"] else ""
        return cls(hook, name, bool(on_step), bool(on_epoch), reduce, options["logger"] is not False, loader, suffix)

    @property
    def in_training(self) -> bool:
        return self.hook in IN_TRAINING_BATCH or self.hook.startswith("on_train_")

    def column(self, level: str) -> str:
        """The name at the `level` "step" or "epoch"."""
        return f"{self.name}_{level}{self.suffix}" if self.on_step and self.on_epoch else self.name + self.suffix


def as_number(name: str, value: Any) -> float:
    if isinstance(value, numbers.Real) or (isinstance(value, Tensor) and value.numel() == 1):
        return float(value.detach() if isinstance(value, Tensor) else value)
    shown = f"a tensor of shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
    raise ValueError(f"self.log({name!r}) got {shown}. Log one number, or a metric that computes one.")


class Logs:
    def __init__(self) -> None:
        self.latest: dict[str, float] = {}
        """Each name's last value, which Lightning calls `callback_metrics`."""
        self.row: dict[str, float] = {}
        """Those that were logged since the last row of the history."""
        self.step: dict[str, float] = {}
        """What this training batch has for the loggers."""
        self._sums: dict[Entry, tuple[float, float]] = {}
        self._metrics: dict[Entry, str] = {}
        """The names of the submodules that were logged as objects."""

    def add(self, entry: Entry, value: float, size: float) -> None:
        self._add_step(entry, value)
        if entry.on_epoch:
            total, weight = self._sums.get(entry, (value if entry.reduce in ("max", "min") else 0.0, 0.0))
            if entry.reduce in ("max", "min"):
                total = getattr(torch.tensor([total, value], dtype=torch.float64), entry.reduce)().item()  # keeps NaN
            else:
                total += value * size if entry.reduce == "mean" else value
            self._sums[entry] = total, weight + size

    def add_metric(self, entry: Entry, path: str, metric: Any) -> None:
        self._metrics[entry] = path
        if entry.on_step and (value := vars(metric)["_forward_cache"]) is not None:
            self._add_step(entry, as_number(entry.name, value))

    def _add_step(self, entry: Entry, value: float) -> None:
        if entry.on_step and entry.in_training:
            self._publish(entry, "step", value)
            if entry.to_loggers:
                self.step[entry.column("step")] = value

    def _publish(self, entry: Entry, level: str, value: float) -> None:
        values = {entry.name + entry.suffix: value, entry.column(level): value}
        self.latest |= values
        self.row |= values

    def compute(self, training: bool, metrics: Mapping[str, Any], hook: str | None = None) -> dict[Entry, float]:
        """Publishes and returns the epoch's values so far: those of training or of evaluation, or of one `hook`."""
        values = {}
        for entry in (*self._sums, *self._metrics):
            if entry.on_epoch and entry.in_training == training and hook in (None, entry.hook):
                if entry in self._metrics:
                    values[entry] = as_number(entry.name, metrics[self._metrics[entry]].compute())
                else:
                    total, weight = self._sums[entry]
                    values[entry] = total if entry.reduce != "mean" else total / weight if weight else float("nan")
                self._publish(entry, "epoch", values[entry])
        return values

    def reset(self, training: bool, metrics: Mapping[str, Any]) -> None:
        """Ends an epoch. As in Lightning, that resets the metrics which were logged as objects."""
        for entry in [each for each in self._metrics if each.in_training == training]:
            metrics[self._metrics.pop(entry)].reset()
        self._sums = {entry: sums for entry, sums in self._sums.items() if entry.in_training != training}

    def state_dict(self) -> dict[str, Any]:
        sums, metrics = (
            [[list(entry), value] for entry, value in each.items()] for each in (self._sums, self._metrics)
        )
        return {"latest": dict(self.latest), "row": dict(self.row), "sums": sums, "metrics": metrics}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.latest, self.row = dict(state["latest"]), dict(state["row"])
        self._sums = {Entry(*entry): tuple(value) for entry, value in state["sums"]}
        self._metrics = {Entry(*entry): path for entry, path in state["metrics"]}
