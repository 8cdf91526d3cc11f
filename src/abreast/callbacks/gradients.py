"""Gradients by parameter name: as norms, as histograms, or saved whole."""

from __future__ import annotations

from collections.abc import Sequence
from fnmatch import fnmatchcase
from os import PathLike
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from abreast.callbacks.base import Callback
from abreast.callbacks.loggers.files import locate
from abreast.checkpoint.tensorfile import serialize
from abreast.errors import check_count, unknown_name
from abreast.optim.gradients import as_real, widened
from abreast.storage.paths import put

if TYPE_CHECKING:
    from abreast.run import Run

FORMS = ("norms", "histograms", "whole")
BINS = 64


class Gradients(Callback):
    """Records the whole batch's gradients, before clipping.

    Args:
        form: "norms" and "histograms" go to the loggers. "whole" writes a safetensors file for each step.
        every: Records once in so many steps.
        names: A pattern such as "encoder.*.weight", or a list of them, that picks parameters.
        path: The folder for "whole"; by default `run_dir/gradients`.
    """

    lightweight = True

    def __init__(
        self,
        form: str = "norms",
        *,
        every: int = 50,
        names: str | Sequence[str] = "*",
        path: str | PathLike[str] | None = None,
    ) -> None:
        if form not in FORMS:
            raise unknown_name("form of Gradients", form, FORMS)
        check_count("every", every)
        if path is not None and form != "whole":
            raise ValueError(f"Gradients({form!r}) goes to the loggers and writes no file. Leave out path.")
        self.form, self._every, self._path = form, every, path
        self._patterns = [names] if isinstance(names, str) else list(names)
        if not self._patterns or not all(isinstance(pattern, str) for pattern in self._patterns):
            raise ValueError(f"names must be a pattern such as 'head.*', or a list of them, not {names!r}.")
        self._found: dict[str, Any] = {}

    def on_fit_start(self, run: Run) -> None:
        names = list(run.engine.named_parameters())
        for pattern in self._patterns:
            if not any(fnmatchcase(name, pattern) for name in names):
                raise ValueError(f"Gradients: no parameter is named like {pattern!r}. Some names: {names[:20]}.")
        self._names = {name for name in names if any(fnmatchcase(name, pattern) for pattern in self._patterns)}
        self._found = {}
        if self.form == "whole":
            self._folder = locate(self._path, run.run_dir, "gradients", self)

    def on_gradients(self, run: Run, optimizer: str) -> None:
        if (run.step + 1) % self._every:
            return
        gradients = run.engine.gradients()
        if run.world.is_main:
            measure = {"norms": _norm, "histograms": _histogram, "whole": _copy}[self.form]
            held = {id(p) for group in run.engine.optimizers[optimizer].param_groups for p in group["params"]}
            for name, parameter in run.engine.named_parameters().items():
                # Another optimizer's gradients may still be there, and clipped by now.
                if name in gradients and name in self._names and id(parameter) in held:
                    self._found[name] = measure(gradients[name].detach())

    def on_step_end(self, run: Run) -> None:
        found, self._found = self._found, {}
        if not found:
            return
        if self.form == "norms":
            norms = torch.stack([norm.to(run.world.device) for norm in found.values()]).tolist()  # one host sync
            run.emit("grad_norm", values=dict(zip(found, norms, strict=True)))
        elif self.form == "histograms":
            for name, histogram in found.items():
                run.emit("histogram", name=f"gradient/{name}", **histogram)
        else:
            put(self._folder / f"step-{run.step:08}.safetensors", serialize(found))


def _real(gradient: Tensor) -> Tensor:
    """The stored values as real numbers of at least 32 bits: the rows that a sparse gradient leaves out stay out."""
    values = gradient.coalesce().values() if gradient.is_sparse else gradient
    return widened(as_real(values))


def _norm(gradient: Tensor) -> Tensor:
    return torch.linalg.vector_norm(_real(gradient))


def _histogram(gradient: Tensor) -> dict[str, Any]:
    import numpy

    values = _real(gradient).cpu().numpy().ravel()
    finite = values[numpy.isfinite(values)]
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
    room = max(abs(low), abs(high)) * 1e-6 or 1e-6
    edges = numpy.linspace(low, high, BINS + 1) if high - low > room else numpy.linspace(low - room, high + room, 2)
    counts, _ = numpy.histogram(finite, edges)
    return {"edges": edges.tolist(), "counts": counts.tolist(), "non_finite": values.size - finite.size}


def _copy(gradient: Tensor) -> Tensor:
    whole = gradient.to_dense().resolve_conj().to("cpu", copy=True, memory_format=torch.contiguous_format)
    return whole if whole.dtype is torch.complex64 else as_real(whole)  # safetensors has no other complex dtype
