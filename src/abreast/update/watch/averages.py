"""Reported values that are no means over the samples, so that their average over the pieces depends on the cut.

An evaluation loss and the logs have no autograd graph to read. So this follows torch's calls in the step itself, from
the batch and the model's outputs, and forgets a value at the first call that might make a mean of it.
"""

from __future__ import annotations

import math
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from abreast import _torch, comm, tree
from abreast.output import BatchLoss, Output, here
from abreast.tasks import Step
from abreast.update.runner import ModelRunner

CALLS = 3
"""How many calls of each step are watched."""
IGNORED = -100

LOSS = "The evaluation loss"
ROWS, MEAN = "rows", "mean"
SUM = "a sum over the samples"
CURVED = "a function of a mean, as a root or a perplexity is"
SPREAD = "an extreme, a median or a spread of the samples"
COUNTED = "a mean over a count of targets, as with ignored targets or class weights, but has no Output.weight"
WHOLE = "with `metrics=` or in the function of an abreast.BatchLoss, which sees the whole batch."
REMEDIES = {
    SUM: "Divide the sum by the piece's number of samples, and multiply the result if you need the total.",
    CURVED: f"Give the mean itself and apply the function to the result, or compute it {WHOLE}",
    SPREAD: f"Compute it {WHOLE}",
    COUNTED: "Return abreast.Output(loss, weight=...) with the number of targets that count, or with the sum of their "
    "class weights. That weights the logs too, so leave a mean over the samples, such as an accuracy, to `metrics=`.",
}

SUMS, MEANS = {"sum", "nansum", "count_nonzero"}, {"mean", "nanmean"}
SPREADS = {"max", "min", "amax", "amin", "median", "std", "var", "norm", "vector_norm"}
OVER_AN_AXIS = SUMS | MEANS | SPREADS | {"softmax", "log_softmax", "normalize"}
CURVES = {"sqrt", "exp", "exp2", "log", "log2", "log10", "reciprocal", "rdiv", "rtruediv"}
NUMBERS_CURVES: list[Callable[[float], float]] = [math.sqrt, math.exp, math.log, math.log10, lambda mean: 2**mean]
NUMBERS_CURVES += [partial(lambda peak, mean: 10 * math.log10(peak**2 / mean), peak) for peak in (1, 2, 255)]  # PSNR
MULTIPLYING = {"mul", "rmul", "imul", "multiply"}
SCALING = MULTIPLYING | {"div", "truediv", "idiv", "itruediv", "true_divide", "divide"}
PICKING = {"unbind", "select", "narrow", "split", "chunk"}
ADDING = {"add", "radd", "iadd"}
KEEPING = {"detach", "clone", "to", "type", "cpu", "float", "double", "long", "int", "item", "neg", "squeeze"}


class Averages:
    def __init__(self, runner: ModelRunner) -> None:
        self._runner, self._calls = runner, Counter[Hashable]()
        self._seen = Counter[str]()
        self.explained: list[Step | None] = []
        """The training steps whose loss has had a warning already."""

    def watched(self, step: Step, key: Hashable) -> Step:
        """The step, with a look at its first calls on cut batches. A training loss is judged by its graph instead."""
        world = self._runner.world
        if self._calls[key] >= CALLS or not world.is_main or comm.shares_process(world):
            return step

        def call(model: Any, data: Any) -> Any:
            at = here.position
            if self._calls[key] >= CALLS or at is None or at.filler or not 1 < at.size < at.batch_size:
                return step(model, data)
            self._calls[key] += 1
            if self._would_disturb():
                return step(model, data)
            with (forms := Forms(at.size, reads=world.device.type != "xla")).following(data):
                result = step(model, data)
            if (tape := world.member.tape) is None or tape.normalised or not tape.used:  # else it may have all rows
                self._judge(result, forms, with_loss=not at.training and step not in self.explained)
            return result

        return call

    def _would_disturb(self) -> bool:
        """Compiled code would be compiled again. An encoder's fast path gives other values at padded places."""
        state, layers = self._runner.state, list(self._runner.state.module.modules())
        encoders = [each for each in layers if isinstance(each, nn.TransformerEncoder) and not each.training]
        return (
            state.config.compile_options is not None
            or _torch.has_compiled()
            or any(map(_torch.is_or_wraps_compiled, layers))
            or any(getattr(each, "use_nested_tensor", False) for each in encoders)
        )

    def _judge(self, result: Any, forms: Forms, with_loss: bool) -> None:
        output = result if isinstance(result, Output) else Output(result)
        values: dict[str, Any] = {f"The logged value {name!r}": each for name, each in dict(output.logs or {}).items()}
        if with_loss and not isinstance(output.loss, BatchLoss):
            values = {LOSS: output.loss, **values}
        found = {subject: form for subject, value in values.items() if (form := forms.of(value)) in REMEDIES}
        counted = [subject for subject, form in found.items() if form == COUNTED]
        for subject in counted[with_loss and output.weight is None :]:  # one weight mends them all
            del found[subject]
        for subject, form in found.items():
            self._seen[subject] += 1
            # Equal small integers are one object, so a constant may be taken for a count once.
            if type(values[subject]) is not int or self._seen[subject] > 1:
                self._runner.world.warn(
                    f"{subject} is {form}. The batch is cut and the pieces' values are averaged, so it depends on the "
                    f"process count and on micro_batch_size. {REMEDIES[form]}"
                )


class Forms(TorchFunctionMode):
    """How each value of one call depends on the piece's samples, where that is sure."""

    def __init__(self, size: int, reads: bool) -> None:
        super().__init__()
        self._size, self._reads, self._thread = size, reads, threading.get_ident()
        self._tensors: dict[int, tuple[weakref.ref[Tensor], str]] = {}
        """By id. A long step, such as one that generates text, must be able to free its tensors."""
        self._numbers: dict[int, tuple[float, str]] = {}
        """By id, with the number, whose id must stay taken."""
        self._ignores_labels = False
        self._inside: nn.Module | None = None
        self._paused = False

    def of(self, value: Any) -> str | None:
        if isinstance(value, Tensor):
            reference, form = self._tensors.get(id(value), (None, None))
            return form if reference and reference() is value else None
        if id(value) in self._numbers:
            return self._numbers[id(value)][1]
        return CURVED if isinstance(value, float) and self._is_curve_of_a_mean(value) else None

    def _is_curve_of_a_mean(self, value: float) -> bool:
        """Python's and NumPy's functions cannot be followed, but their results can be known by their digits."""
        if value == round(value, 6):  # a setting or an accuracy may match by chance
            return False
        for mean in (number for number, form in self._numbers.values() if form in (MEAN, COUNTED)):
            for curve in NUMBERS_CURVES if not math.isclose(value, mean, rel_tol=1e-6) else ():
                with suppress(ArithmeticError, ValueError):
                    if math.isclose(value, curve(mean), rel_tol=1e-12):
                        return True
        return False

    def _note(self, value: Any, form: str | None) -> None:
        if isinstance(value, Tensor) and form:
            self._tensors[id(value)] = weakref.ref(value), form
        elif isinstance(value, Tensor):  # it may have been changed in place
            self._tensors.pop(id(value), None)
        elif form and (type(value) is float or (type(value) is int and value > 1)):
            self._numbers[id(value)] = value, form

    @contextmanager
    def following(self, data: Any) -> Iterator[None]:
        for tensor in filter(self._has_rows, _tensors_in(data)):
            self._note(tensor, ROWS)
            self._ignores_labels |= tensor.dtype == torch.int64 and self._ignores_unevenly(tensor, IGNORED)
        # Hooks on the layers themselves would turn off the fast path of torch's transformer.
        with (
            register_module_forward_pre_hook(self._enter_layer),
            register_module_forward_hook(self._leave_layer, always_call=True),
            self,
        ):
            try:
                yield
            finally:
                self._go_on()  # torch calls no hook after a KeyboardInterrupt

    def _has_rows(self, value: Any) -> bool:
        return isinstance(value, Tensor) and not value.is_nested and value.shape[:1] == (self._size,)

    def _enter_layer(self, layer: nn.Module, arguments: Any) -> None:
        """The model runs without this mode, which would turn off that fast path too."""
        if _is_traced() or self._inside is not None or threading.get_ident() != self._thread:
            return
        if next(layer.parameters(), None) is not None:
            self._inside, self._paused = layer, _torch.innermost_function_mode() is self
            if self._paused:
                self.__exit__(None, None, None)

    def _leave_layer(self, layer: nn.Module, arguments: Any, output: Any) -> None:
        if _is_traced() or layer is not self._inside or threading.get_ident() != self._thread:
            return
        for tensor in _tensors_in(output):
            # A model that is given labels, as Hugging Face's are, returns their mean loss.
            is_loss = self._ignores_labels and tensor.is_floating_point() and not tensor.dim()
            self._note(tensor, ROWS if self._has_rows(tensor) else COUNTED if is_loss else None)
        self._go_on()

    def _go_on(self) -> None:
        if self._paused:
            self.__enter__()
        self._inside, self._paused = None, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if _is_traced() or self._inside is not None:
            return result
        name = getattr(func, "__name__", "").strip("_").removeprefix("linalg_")
        for each in result if isinstance(result, tuple) else [result]:
            if isinstance(each, (Tensor, int, float)):
                self._note(each, self._form(name, args, kwargs or {}, each))
        return result

    def _form(self, name: str, args: Any, kwargs: dict[str, Any], result: Any) -> str | None:
        forms = [self.of(each) for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
        if not any(forms) or name.endswith("_like") or name.startswith("new_"):
            return None
        number = args[1] if len(args) > 1 and type(args[1]) in (int, float) else None
        if name in KEEPING or (name in MULTIPLYING and forms == [ROWS] and self._is_constant(number)):
            return forms[0]
        if isinstance(result, Tensor) and result.dim():
            return ROWS if self._keeps_rows(name, forms, args, kwargs, result) else None
        if forms[0] == ROWS:
            return self._reduced(name, args, kwargs) if isinstance(result, Tensor) else None
        if name in ADDING:
            return next((form for form in forms if form in REMEDIES), MEAN if None not in forms else None)
        if name in CURVES or (name == "pow" and number == 0.5):
            return CURVED if forms in ([MEAN], [COUNTED]) or (forms == [CURVED] and name.startswith("log")) else None
        return forms[0] if name in SCALING and forms in ([MEAN], [CURVED]) else None

    def _is_constant(self, factor: float | None) -> bool:
        """Another factor may come from the piece's size, and so make a mean or a percentage of a sum."""
        return factor is not None and abs(factor) >= 1 and not math.isclose(factor * self._size, 100)

    def _keeps_rows(
        self, name: str, forms: list[str | None], args: Any, kwargs: dict[str, Any], result: Tensor
    ) -> bool:
        if set(forms) != {ROWS} or name in PICKING or (name in SCALING and len(forms) == 1):
            return False
        if name == "getitem":  # what a loop computes for each sample is no value of the piece
            first = args[1][0] if isinstance(args[1], tuple) and args[1] else args[1]
            return (
                first.dim() > 0
                if isinstance(first, Tensor)
                else first is ... or (isinstance(first, slice) and self._has_rows(result))
            )
        if name not in OVER_AN_AXIS or len(forms) > 1:
            return True
        axes = kwargs.get("dim", kwargs.get("axis", args[1] if len(args) > 1 else 0))
        axes = axes if isinstance(axes, (tuple, list)) else [axes]
        spares_first = all(isinstance(axis, int) and axis % args[0].dim() for axis in axes) if args else False
        return spares_first and self._has_rows(args[0]) and self._has_rows(result)

    def _reduced(self, name: str, args: Any, kwargs: dict[str, Any]) -> str | None:
        """The form of a scalar that is made from rows."""
        reduction = kwargs.get("reduction")
        if kwargs.get("size_average") is not None:  # the old way to say it
            reduction = "mean" if kwargs["size_average"] else "sum"
        if name in SUMS or reduction == "sum":
            return SUM
        if name in ("cross_entropy", "nll_loss") and self._counts_targets(args[1], kwargs):
            return COUNTED
        return MEAN if name in MEANS or reduction in ("mean", "batchmean") else SPREAD if name in SPREADS else None

    def _counts_targets(self, target: Tensor, options: dict[str, Any]) -> bool:
        if target.is_floating_point():  # probabilities, whose loss is a mean over the samples
            return False
        return options.get("weight") is not None or self._ignores_unevenly(target, options.get("ignore_index", IGNORED))

    def _ignores_unevenly(self, labels: Tensor, ignored: int) -> bool:
        """Where each sample has as many labels that count, the mean over them is also that over the samples."""
        with suppress(RuntimeError):  # they are not in rows, or cannot be read, as under vmap
            counts = (labels == ignored).reshape(self._size, -1).sum(1) if self._reads else None
            return counts is not None and bool((counts != counts[0]).any())
        return False


def _tensors_in(values: Any) -> list[Tensor]:
    with suppress(ValueError):  # nested too deep
        return tree.tensors(values)
    return []


def _is_traced() -> bool:
    return torch.compiler.is_compiling() or torch.jit.is_tracing()
