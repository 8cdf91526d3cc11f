"""Stand-ins for a step's random numbers, which are the same however the batch is cut."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from abreast import _torch

PATTERNS = ("by sample", "by column", "flat")
"""What a stand-in depends on: its sample and its place on the last axis, only that place, or nothing.

The first is most like real noise, so that a random mask still differs between samples. But it has to guess which axis
holds the samples, and where it guesses wrong, the later ones still hold.
"""
MOST_DRAWS = 10_000
_NUMPY_ARRAYS = ("rand", "random", "random_sample", "uniform", "randn", "standard_normal", "normal", "randint")
_NUMPY_SCALARS = ("beta", "binomial", "choice", "exponential", "gamma", "poisson")
_PYTHON = ("random", "uniform", "gauss", "normalvariate", "betavariate", "randint", "randrange", "choice")


class Draws:
    """While `installed`, it replaces what torch, NumPy and Python draw for the samples that `rows` names."""

    def __init__(self, pattern: str, rows: Callable[[], Sequence[int] | None]) -> None:
        self._pattern, self._rows, self._installed = pattern, rows, False
        self.count = 0
        """The draws since the step was called."""
        self.layouts: list[tuple[bool, int]] = []
        """For each stand-in since then: whether it went by sample, and otherwise the length of its last axis."""
        self.on_host = False
        """Whether any draw used one of the host's global generators."""

    @contextmanager
    def installed(self) -> Iterator[None]:
        with ExitStack() as undo:
            self._installed = True
            undo.callback(setattr, self, "_installed", False)  # a module that is imported meanwhile may keep a stand-in
            for module, names, draw in (
                (np.random, (*_NUMPY_ARRAYS, *_NUMPY_SCALARS, "permutation"), self._numpy),
                (random, _PYTHON, self._python),
            ):
                for name in names:
                    undo.callback(setattr, module, name, real := getattr(module, name))
                    stand_in = partial(draw, name, real)
                    vars(stand_in)["__self__"] = getattr(real, "__self__", None)  # how code finds the generator
                    setattr(module, name, stand_in)
            undo.enter_context(_torch.intercepting_operators(self._operator))
            yield

    def restart(self) -> None:
        self.count, self.layouts = 0, []

    def _replaces(self, on_host: bool = True) -> bool:
        if not self._installed or self._rows() is None:
            return False
        self.count, self.on_host = self.count + 1, self.on_host or on_host
        if self.count > MOST_DRAWS:  # a loop that draws until it gets another number would never end
            raise RuntimeError(f"The step drew random numbers more than {MOST_DRAWS} times.")
        return True

    def uniform(self, shape: Sequence[int], device: torch.device | str = "cpu") -> Tensor:
        """Values between 0 and 1."""
        rows, wide = self._rows(), {"dtype": torch.float64, "device": device}
        row = column = torch.zeros((), **wide)  # type: ignore[call-overload]
        by_sample = self._pattern == "by sample" and rows is not None and tuple(shape[:1]) == (len(rows),)
        self.layouts.append((by_sample, 0 if by_sample or len(shape) < 2 else shape[-1]))
        if by_sample and rows is not None:
            row = torch.tensor(rows).to(row).view(-1, *[1] * (len(shape) - 1))
        if self._pattern != "flat" and len(shape) > 1:
            column = torch.arange(shape[-1]).to(column)
        mixed = 0.3 + row * 0.618034 + column * 0.414214 + row * (row + column) * column * 0.732051
        return (mixed % 1).clamp(1e-3, 1 - 1e-3).expand(tuple(shape))

    def _operator(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        kind, names = _described(operator)
        if not kind or self._rows() is None:
            return operator(*args, **kwargs)
        given = {**dict(zip(names, args, strict=False)), **kwargs}
        if kind == "fused dropout":
            rate = next(name for name in ("dropout_p", "dropout", "p") if name in names)
            if given.get(rate) and self._replaces(args[0].is_cpu):
                args = tuple(0.0 if name == rate else value for name, value in zip(names, args, strict=False))
                kwargs = {name: 0.0 if name == rate else value for name, value in kwargs.items()}
            return operator(*args, **kwargs)
        result = operator(*args, **kwargs)
        self._replaces(result.is_cpu and given.get("generator") is None)
        if kind == "bernoulli":
            given["p"] = given.get("p", 0.5) if "p" in names else given["self"]
            if not isinstance(given["p"], Tensor) and given["p"] >= 0.5:  # dropout, which is simply left out
                return result.fill_(1)
        if kind == "randperm":
            return result.copy_(torch.arange(len(result)))
        if kind == "multinomial":
            return result.copy_(self._choices(given["self"], result.shape, given.get("replacement", False)))
        return result.copy_(_SHAPED[kind](self.uniform(result.shape, result.device), given))

    def _choices(self, chances: Tensor, shape: torch.Size, replacement: bool) -> Tensor:
        if replacement:
            totals = chances.double().cumsum(-1)
            return torch.searchsorted(totals, (self.uniform(shape, chances.device) * totals[..., -1:]).contiguous())
        return (chances / -self.uniform(chances.shape, chances.device).log()).topk(shape[-1]).indices

    def _numpy(self, name: str, real: Any, *args: Any, **kwargs: Any) -> Any:
        result = real(*args, **kwargs)
        if not self._replaces():
            return result
        if name == "permutation":
            return np.arange(len(result)) if np.ndim(args[0]) == 0 else np.array(args[0])
        if np.ndim(result) == 0:
            return getattr(np.random.RandomState(0), name)(*args, **kwargs)
        if name not in _NUMPY_ARRAYS:
            return result
        uniform = self.uniform(result.shape)
        names = {"normal": ("loc", "scale"), "uniform": ("low", "high"), "randint": ("low", "high")}.get(name, ())
        given = {**dict(zip(names, args, strict=False)), **kwargs}
        if name in ("randn", "standard_normal", "normal"):
            return given.get("loc", 0) + given.get("scale", 1) * torch.special.ndtri(uniform).numpy()
        low, high = given.get("low", 0), given.get("high", None if name == "randint" else 1)
        low, high = (0, low) if high is None else (low, high)
        return (low + ((np.asarray(high) - low) * uniform.numpy()).astype(result.dtype)).astype(result.dtype)

    def _python(self, name: str, real: Any, *args: Any, **kwargs: Any) -> Any:
        return (getattr(random.Random(1), name) if self._replaces() else real)(*args, **kwargs)


def _dirichlet(uniform: Tensor, given: dict[str, Any]) -> Tensor:
    shares = given["self"] * (0.5 + uniform)
    return shares / shares.sum(-1, keepdim=True)


_SHAPED: dict[str, Callable[[Tensor, dict[str, Any]], Tensor]] = {
    "rand": lambda u, given: u,
    "uniform": lambda u, given: given.get("from", 0) * (1 - u) + given.get("to", 1) * u,
    "randn": lambda u, given: torch.special.ndtri(u),
    "normal": lambda u, given: given.get("mean", 0) + given.get("std", 1) * torch.special.ndtri(u),
    "randint": lambda u, given: (given.get("low", 0) * (1 - u) + given["high"] * u).floor(),
    "exponential": lambda u, given: -u.log() / given.get("lambd", 1),
    "poisson": lambda u, given: (given["self"] * (0.5 + u)).round(),
    "standard_gamma": lambda u, given: given["self"] * (0.5 + u),
    "sample_dirichlet": _dirichlet,
    "bernoulli": lambda u, given: u < given["p"],
}


@cache
def _described(operator: Any) -> tuple[str, list[str]]:
    """The kind of draw that one of torch's operators makes, or "", and the names of its arguments."""
    name, names = operator.overloadpacket.__name__.strip("_").removesuffix("_like"), _torch.argument_names(operator)
    if name == "native_dropout" or "dropout_p" in names or "dropout" in names:
        return "fused dropout", names
    return name if name in (*_SHAPED, "randperm", "multinomial") else "", names
