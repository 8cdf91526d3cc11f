"""A few steps of the user's training, in a worker, on its own copies, with a record of all that could differ."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterator
from contextlib import closing, nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch

from abreast.data.pieces import Batch
from abreast.engine import Engine
from abreast.errors import AbreastWarning
from abreast.output import position
from abreast.verify.float64 import in_float64
from abreast.verify.traces import Trace, sketch, tracing


class TrialSpec(NamedTuple):
    steps: int
    wide: bool
    """Whether to run in float64."""
    options: dict[str, Any]
    """The Engine's."""


@dataclass
class Record:
    """One step."""

    size: int
    pieces: int
    loss: float = 0.0
    gradients: dict[str, dict[str, np.ndarray]] = field(default_factory=dict)
    """By optimizer and parameter."""
    buffers: dict[str, np.ndarray] = field(default_factory=dict)
    traces: dict[tuple[str, int], Trace] = field(default_factory=dict)
    """By the step function's name and the piece's offset."""

    def traces_of(self, name: str) -> list[Trace]:
        return [self.traces[key] for key in sorted(self.traces) if key[0] == name]


class Trial:
    def __init__(self, parts: dict[str, Any]) -> None:
        warnings.simplefilter("ignore", AbreastWarning)  # the verdict says it better
        if "torch._dynamo" in sys.modules:
            torch.compiler.set_stance("force_eager")
        torch.backends.cudnn.allow_tf32 = False
        self.spec: TrialSpec = parts["spec"]
        self.data, self.functions = parts["data"], parts["step"]
        steps = {name: partial(self._recorded, name) for name in self.functions}
        self.engine = Engine(
            parts["model"],
            parts["optimizer"],
            steps.get("", steps),
            scheduler=parts["scheduler"],
            strategy="ddp",
            precision="fp64" if self.spec.wide else "fp32",
            **self.spec.options,
        )

    def batches(self) -> Iterator[Batch]:
        while True:
            yield from self.engine.batches(self.data)

    def update(self, batch: Batch) -> Record:
        record = self._record = Record(batch.size, batch.count)

        def note(optimizer: str) -> None:
            record.gradients[optimizer] = {name: sketch(value) for name, value in self.engine.gradients().items()}

        record.loss = self.engine.update(batch, on_gradients=note).loss
        record.buffers = {name: sketch(value) for name, value in self.engine.module.named_buffers()}
        return record

    def call(self, name: str, batch: Any) -> tuple[Any, Trace]:
        precision = in_float64() if self.spec.wide else nullcontext()
        with tracing(self.engine.module, batch, position().size) as trace, precision:
            return self.functions[name](self.engine.model, batch), trace

    def _recorded(self, name: str, model: Any, batch: Any) -> Any:
        output, trace = self.call(name, batch)
        if not position().filler and torch.is_grad_enabled():  # lazy modules are first run without gradients
            self._record.traces.setdefault((name, position().offset), trace)  # SAM's second pass is not the first
        return output


def run_trial(parts: dict[str, Any]) -> list[Record]:
    trial = Trial(parts)
    with closing(trial.engine):
        return [trial.update(batch) for batch in islice(trial.batches(), trial.spec.steps)]
