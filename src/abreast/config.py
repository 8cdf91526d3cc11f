"""Every option of the Trainer and the Engine, checked once. It needs no model, device or process group."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, Literal

import torch
from torch import Tensor

from abreast.data.tokens import Tokens
from abreast.errors import SetupError, check_count, unknown_name
from abreast.metrics.collection import MetricCollection
from abreast.optim.averaging import EMA
from abreast.optim.clipping import Clip
from abreast.optim.gradients import check_number
from abreast.patterns import Patterns, as_patterns
from abreast.precision import Formats, Precision
from abreast.storage.paths import Location
from abreast.tasks import Step, named_steps

Backward = Callable[[Tensor, str, bool], object]
Clipping = float | Clip | Mapping[str, float | Clip]
Execution = Literal["eager", "no-read", "cuda-graph"]
EXECUTIONS = ("eager", "no-read", "cuda-graph")


@dataclass(frozen=True, eq=False)
class Config:
    """The Trainer's arguments, which its docstring describes. The Engine lacks those from `callbacks` on."""

    step: Step | Mapping[str, Step] | None
    eval_step: Step | Mapping[str, Step] | None
    devices: int | str | torch.device | Sequence[int | str | torch.device]
    strategy: object
    precision: str | Precision
    micro_batch_size: int | Tokens | Literal["auto"] | None
    clip: Clipping | None
    seed: int | None
    metrics: Mapping[str, Any] | None
    every: Mapping[str, int] | None
    average: EMA | None
    backward: Backward | None
    max_skips: int
    compile: bool | Mapping[str, Any]
    execution: Execution
    timeout: float | None
    activation_checkpointing: Patterns = ()
    bitwise: bool = False
    eval_metrics: Mapping[str, Any] | None = None
    callbacks: Sequence[object] = ()
    """Without the loggers, which stay in the calling process."""
    run_dir: Location | None = None
    progress: bool = False
    stateful: Mapping[str, Any] | None = None
    nodes: int | None = None
    restarts: int = 0

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> Config:
        """Picks the options out of a constructor's `locals()`."""
        return cls(**{field.name: arguments[field.name] for field in fields(cls) if field.name in arguments})

    def __post_init__(self) -> None:
        size = self.micro_batch_size
        if isinstance(size, str) and size != "auto":
            raise SetupError(
                f'micro_batch_size must be a number, an abreast.data.Tokens, "auto" or None, not {size!r}.'
            )
        if size not in (None, "auto") and not isinstance(size, Tokens):
            check_count("micro_batch_size", size)
        if self.seed is not None:
            check_count("seed", self.seed, least=0)
        check_count("max_skips", self.max_skips, least=0)
        check_count("restarts", self.restarts, least=0)
        if self.timeout is not None:
            check_number("timeout", self.timeout)
        if self.average is not None and not isinstance(self.average, EMA):
            raise TypeError(f"`average` must be an abreast.optim.EMA, not {self.average!r}.")
        if self.backward is not None and not callable(self.backward):
            raise TypeError(
                f"`backward` must be a function of (loss, optimizer name, last piece), not {self.backward!r}."
            )
        if not isinstance(self.compile, (bool, Mapping)):
            raise TypeError(
                f"`compile` must be True, False or a dict of torch.compile's options, not {self.compile!r}."
            )
        if self.execution not in EXECUTIONS:
            raise unknown_name("execution", self.execution, EXECUTIONS)
        if self.restarts and self.run_dir is None:
            raise SetupError("`restarts` continues from the last checkpoint, so it needs a run_dir.")
        if not isinstance(self.bitwise, bool):
            raise TypeError(f"`bitwise` is True or False, not {self.bitwise!r}. OMP_NUM_THREADS sets its thread count.")
        if self.bitwise and size in (None, "auto"):
            raise SetupError(
                "bitwise=True needs the same pieces on any number of processes. Set micro_batch_size to a number or "
                "an abreast.data.Tokens."
            )
        self._check_stateful()
        patterns = as_patterns("activation_checkpointing", self.activation_checkpointing)
        object.__setattr__(self, "activation_checkpointing", patterns)
        _ = self.steps, self.eval_steps, self.formats, MetricCollection(self.metrics)  # each checks its input
        MetricCollection(self.eval_metrics)
        if both := [name for name in self.eval_metrics or () if name in (self.metrics or ())]:
            raise SetupError(
                f"{both[0]!r} is in `metrics` and in `eval_metrics`. Validation gets both dicts, so name it in one."
            )

    def _check_stateful(self) -> None:
        if self.stateful is not None and not isinstance(self.stateful, Mapping):
            kind = type(self.stateful).__name__
            raise TypeError(f'`stateful` must be a dict such as {{"buffer": replay}}, not a {kind}.')
        for name, value in (self.stateful or {}).items():
            if not is_stateful(value):
                raise TypeError(f"stateful[{name!r}] needs the methods state_dict and load_state_dict.")
        object.__setattr__(self, "stateful", dict(self.stateful or {}))  # the caller's dict may change

    @cached_property
    def steps(self) -> dict[str, Step]:
        """The training steps by name. A single one is named ""."""
        return named_steps(self.step)

    @cached_property
    def eval_steps(self) -> dict[str, Step]:
        return named_steps(self.eval_step, "eval_step") or self.steps

    def eval_steps_are_by_loader(self, loaders: Collection[str], optimizers: Collection[str]) -> bool:
        """Whether `eval_step` is a dict with a step for each of these validation loaders."""
        names = self.eval_steps.keys() if isinstance(self.eval_step, Mapping) and self.eval_step else set()
        if names.isdisjoint(loaders) or names <= {*optimizers, *self.steps}:
            return False
        if missing := [name for name in loaders if name not in names]:
            raise SetupError(
                f"`eval_step` has steps for the validation loaders {list(names)}, but none for {missing[0]!r}. Add one."
            )
        return True

    @cached_property
    def formats(self) -> Formats:
        return (self.precision if isinstance(self.precision, Precision) else Precision(self.precision)).formats

    @property
    def auto_size(self) -> bool:
        """Whether pieces are halved when memory runs out."""
        return self.micro_batch_size == "auto"

    @property
    def compile_options(self) -> dict[str, Any] | None:
        """The keywords for `torch.compile`, or None if the model is not compiled."""
        return dict(self.compile) if isinstance(self.compile, Mapping) else {} if self.compile else None


def is_stateful(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
