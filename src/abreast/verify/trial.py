"""A few steps of the user's training on copies, with a record of all that could differ."""

from __future__ import annotations

import dataclasses
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, chain
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from abreast import _torch, comm, tree
from abreast.batchnorm import sync_batchnorm
from abreast.comm import World
from abreast.data.tokens import Tokens
from abreast.data.transfer import copy_batch
from abreast.errors import AbreastWarning
from abreast.optim.gradients import parameters_of
from abreast.output import TRAINING, BatchLoss, Output, as_output, checked_loss, here, position
from abreast.placement import overwrite, place
from abreast.references import modules_used_by
from abreast.rng import own_generators_seeded, preserved, seed_all
from abreast.state import TrainState
from abreast.verify import attributes, loading
from abreast.verify.attributes import Attribute
from abreast.verify.draws import PATTERNS, Draws
from abreast.verify.float64 import Widening, float64_by_default
from abreast.verify.stored import OwnValues, Stored
from abreast.verify.traces import LOSS, Site, Trace, checksums, sketch, tracing


class Setup(NamedTuple):
    """How a trial departs from the user's own run."""

    micro_batch_size: int | Tokens | None = None
    draws: str = "real"
    """"real"; "same", where every piece has one seed and every sample its own; or that with one of PATTERNS."""
    vary: str = ""
    """Other seeds for the "samples", "collate" or "step"; or "loading twice" or "step twice" with the same.

    "again" changes nothing, and asks for a second run.
    """
    nudge: int = 0
    """If not 0, the seed of a change to the last bit of the weights and gradients in each step."""
    batchnorm: str = ""
    """"frozen" or "synced"."""
    hooks: str = ""
    """The parameters' gradient hooks are "removed", or run "once" on the batch's gradient, as `clip` does."""
    reset_attributes: bool = False
    only_attributes: tuple[Attribute, ...] | None = None
    kept_apart: tuple[Stored, ...] = ()
    """The stored tensors of which each piece gets a value of its own."""
    reset_generators: bool = False
    collate_whole: bool = False
    muted: tuple[Site, ...] = ()
    """Where values are replaced with constants."""
    still_from: int | None = None
    """From this step on nothing is updated, and each piece's own gradient is recorded."""
    traced: bool = False


@dataclass
class PieceRecord:
    trace: Trace
    weight: float = 0.0
    vector: np.ndarray | None = None
    """The loss and then the gradient, in a still step."""
    ends: tuple[int, ...] = ()
    """Where the loss and each parameter's gradient end in `vector`."""
    batch_loss: bool = False
    drew: bool = False
    drew_on_host: bool = False
    layouts: list[tuple[bool, int]] = field(default_factory=list)
    """Of the stand-ins for its random numbers."""
    communicated: bool = False
    has_logs: bool = False


@dataclass
class Record:
    """One step."""

    size: int
    count: int
    """Of pieces."""
    loss: float = 0.0
    logs: dict[str, float] = field(default_factory=dict)
    """As the Engine reports them. The plain loop has none."""
    gradients: dict[str, dict[str, np.ndarray]] = field(default_factory=dict)
    """By optimizer and parameter, before clipping."""
    weights: dict[str, np.ndarray] = field(default_factory=dict)
    buffers: dict[str, np.ndarray] = field(default_factory=dict)
    """With the frozen parameters, which a step may write as well."""
    pieces: dict[tuple[str, int], PieceRecord] = field(default_factory=dict)
    """By the step function's name and the piece's first row."""
    attributes: list[Attribute] = field(default_factory=list)
    """Those that may have changed since the start."""
    stored: list[Stored] = field(default_factory=list)
    """The plain tensors that the steps have written. Only a trial that runs each step twice looks for them."""
    error: str = ""

    def pieces_of(self, name: str) -> list[PieceRecord]:
        return [self.pieces[key] for key in sorted(self.pieces) if key[0] == name]

    def traces_of(self, name: str) -> list[Trace]:
        return [piece.trace for piece in self.pieces_of(name)]


def headline(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0][:200]


@contextmanager
def trial_settings(wide: bool, device: torch.device) -> Iterator[None]:
    """The process-wide settings under which trials run. They and the generators are restored afterwards."""
    with ExitStack() as stack:
        stack.enter_context(preserved(device))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(float64_by_default() if wide else nullcontext())
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        if device.type == "cuda":
            stack.callback(torch.cuda.empty_cache)
            if not wide:
                stack.callback(setattr, torch.backends.cudnn, "allow_tf32", torch.backends.cudnn.allow_tf32)
                torch.backends.cudnn.allow_tf32 = False
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore", AbreastWarning)  # the verdict says it better
        yield


class Trial:
    """The copies in `parts`, changed as `setup` says. A plain loop or an Engine drives `state`, and this records it.

    With `tolerant`, an error in the step is recorded and the piece left out, so that the ranks stay together.
    """

    def __init__(self, parts: Mapping[str, Any], setup: Setup, world: World, tolerant: bool = False) -> None:
        self.setup, self.world, self.steps, self._tolerant = setup, world, parts["steps"], tolerant
        self._functions = parts["step"]
        steps = {name: partial(self._step, name) for name in self._functions}
        options = {"step": steps.get("", steps), "micro_batch_size": setup.micro_batch_size}
        self.state = state = TrainState(dataclasses.replace(parts["options"], **options))
        state.attach(parts["model"], parts["optimizer"], parts["scheduler"], self._functions)
        self._wide = state.config.precision == "fp64"
        if not comm.shares_process(world):  # the Engine would look for these in `_step`
            used = modules_used_by(*self._functions.values())
            place([state.module, *used], state.optimizers.values(), world.device, state.config.formats)

        self.records: list[Record] = []
        self._draws = Draws(setup.draws, self._rows)
        self._nudges = torch.Generator().manual_seed(setup.nudge)
        self._in_batch_loss = False
        self._own_values = OwnValues(state.module, self._functions, setup.kept_apart)
        self._attributes: attributes.Values | None = None
        self._shapes = {name: buffer.shape for name, buffer in state.module.named_buffers() if not is_lazy(buffer)}
        generators = SimpleNamespace(**{str(k): each for k, each in enumerate(parts.get("generators", ()))})
        self._generators: Callable[[], AbstractContextManager[Any]] = (
            partial(own_generators_seeded, [generators], 0) if setup.reset_generators else nullcontext
        )
        self.data = parts["data"]
        if setup.draws != "real":
            self.data = loading.seeded_by_sample(self.data, setup.vary, self._generators)
        if setup.collate_whole:
            self.data = loading.collated_whole(self.data)
        self._hooks = {p: _torch.gradient_hooks(p) for p in state.named_parameters().values() if setup.hooks}
        for parameter in self._hooks:
            _torch.remove_gradient_hooks(parameter)
        if setup.batchnorm == "synced":
            sync_batchnorm(state.module)
        for name, layer in state.module.named_modules():
            if setup.batchnorm == "frozen" and isinstance(layer, _torch.BatchNorm):
                layer.register_forward_pre_hook(_freeze)
            if sides := {site.side for site in setup.muted if site.layer == name}:
                if "input" in sides:
                    layer.register_forward_pre_hook(lambda _, *inputs: self._muted(inputs), with_kwargs=True)
                if "output" in sides:
                    layer.register_forward_hook(lambda _, inputs, output: self._muted(output))

    # What the loop calls

    @contextmanager
    def recording(self, size: int, count: int) -> Iterator[Record]:
        """The context for the update on one batch."""
        self.records.append(Record(size, count))
        self._nudge(each for each in self.state.named_parameters().values() if each.requires_grad)
        with self._draws.installed() if self.setup.draws in PATTERNS else nullcontext():
            yield self.records[-1]

    def note_gradients(self, optimizer: str, gradients: Callable[[], Mapping[str, Tensor]]) -> None:
        own = parameters_of(self.state.optimizers[optimizer])
        for parameter in own if self.setup.hooks == "once" else ():
            before, after = self._hooks[parameter] if parameter.grad is not None else ((), ())
            for hook in before:
                parameter.grad = parameter.grad if (changed := hook(parameter.grad)) is None else changed
            for hook in after:
                hook(parameter)
        # Another optimizer's parameters may hold one rank's gradient, which is never used.
        ids = set(map(id, own))
        names = {name for name, parameter in self.state.named_parameters().items() if id(parameter) in ids}
        self.records[-1].gradients[optimizer] = {k: sketch(v) for k, v in gradients().items() if k in names}
        self._nudge(parameter.grad for parameter in own if parameter.grad is not None)

    @torch.no_grad()
    def _nudge(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors if self.setup.nudge else ():
            if not is_lazy(tensor) and tensor.layout is torch.strided:
                signs = torch.randint(-1, 2, tensor.shape, generator=self._nudges, device="cpu").to(tensor.device)
                tensor.add_(tensor * signs * torch.finfo(tensor.dtype).eps)

    def note_weights(self, weights: Mapping[str, Any]) -> None:
        record, model = self.records[-1], self.state.model
        record.attributes = attributes.changed(model.module, self._attributes or {})
        ties, trained = model.ties(), {name for name, p in model.parameters().items() if p.requires_grad}
        # A buffer that is not saved and has been resized is a cache.
        unsaved = {model.plain_key(k): v for k, v in model.module.named_buffers() if _has_shape(v, self._shapes.get(k))}
        for name, value in {**unsaved, **weights}.items():
            if isinstance(value, Tensor) and not is_lazy(value) and name not in ties:
                (record.weights if name in trained else record.buffers)[name] = sketch(value)

    # The user's step

    def _rows(self) -> Sequence[int] | None:
        """The samples that the running code is about."""
        if (at := here.position) is None:
            return None
        return range(at.batch_size) if self._in_batch_loss else at.rows

    def _step(self, name: str, model: Any, batch: Any) -> Output | None:
        try:
            return self._recorded(name, model, batch)
        except Exception as error:
            if not self._tolerant:
                raise
            self.records[-1].error = headline(error)
            return None

    def _recorded(self, name: str, model: Any, batch: Any) -> Output | None:
        setup, at, module = self.setup, position(), self.state.module
        if not torch.is_grad_enabled() and any(map(is_lazy, chain(module.parameters(), module.buffers()))):
            here.position = at if setup.draws not in PATTERNS else None  # first weights are really drawn
            with self._widening():
                return self._functions[name](model, batch)
        still = setup.still_from is not None and at.step >= setup.still_from
        restore = save_buffers(module) if still or setup.vary == "step twice" else lambda: None
        if setup.vary == "step twice":
            self._call(name, model, copy_batch(batch))
            restore()
        with tracing(module, batch, at.rows) if setup.traced else nullcontext(Trace()) as trace:
            output = self._call(name, model, batch)
        tape = self.world.member.tape
        piece = PieceRecord(trace, drew=self._draws.count > 0, drew_on_host=self._draws.on_host)
        piece.layouts, piece.communicated = self._draws.layouts, tape is not None and tape.used
        piece.has_logs = output is not None and bool(output.logs)
        if output is not None and isinstance(output.loss, BatchLoss):
            piece.batch_loss = True
            if setup.traced:
                trace[LOSS] = checksums(output.loss.values, at.rows)
            output = dataclasses.replace(output, loss=BatchLoss(self._wrapped(output.loss.fn), *output.loss.values))
        elif output is not None and setup.traced:
            trace[LOSS] = checksums(checked_loss(output), at.rows)
            piece.weight = float(at.size if output.weight is None else output.weight)
            if still:
                piece.vector, piece.ends = self._own_gradient(name, checked_loss(output))
        if still:
            restore()
        if not at.filler:
            self.records[-1].pieces.setdefault((name, at.rows[0]), piece)  # SAM's second pass is not the first
        return None if still else output

    def _call(self, name: str, model: Any, batch: Any) -> Output | None:
        setup = self.setup
        self._draws.restart()
        if setup.draws != "real":
            seed_all(0, TRAINING, position().step, int(setup.vary == "step"), device=self.world.device)
        if self._attributes is None:
            self._attributes = attributes.values_in(self.state.module)
        if setup.reset_attributes:
            attributes.restore(self.state.module, self._attributes, setup.only_attributes)
        follows = setup.kept_apart or setup.vary == "step twice"
        storing = self._own_values.call(name, position().piece, self.records[-1].stored) if follows else nullcontext()
        with storing, self._generators(), self._widening():
            return as_output(self._functions[name](model, batch))

    def _wrapped(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """The function of a BatchLoss, run as the step is. In a partial, the Engine still sees what it holds."""
        return partial(_call_in, self._batch_loss_context, fn)

    @contextmanager
    def _batch_loss_context(self) -> Iterator[None]:
        self._in_batch_loss = True
        self._draws.restart()
        if self.setup.draws != "real":
            seed_all(0, TRAINING, self.state.step, device=self.world.device)
        try:
            with self._widening():
                yield
        finally:
            self._in_batch_loss = False

    def _widening(self) -> AbstractContextManager[Any]:
        return Widening() if self._wide else nullcontext()

    def _own_gradient(self, name: str, loss: Tensor) -> tuple[np.ndarray | None, tuple[int, ...]]:
        task = next(task for task in self.state.tasks if task.name == name)
        parameters = [p for each in task.optimizers.values() for p in parameters_of(each) if p.requires_grad]
        if loss.requires_grad:
            loss.backward(retain_graph=True)  # the Engine goes through the step's collectives again
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
        for parameter in self.state.named_parameters().values():
            parameter.grad = None
        vector = np.concatenate(sketches := [sketch(value) for value in (loss, *gradients)])
        return vector if np.isfinite(vector).all() else None, tuple(accumulate(map(len, sketches)))

    def _muted(self, values: Any) -> Any:
        def constant(tensor: Tensor) -> Tensor:
            return self._draws.uniform(tensor.shape).to(tensor).clone() if tensor.is_floating_point() else tensor

        return tree.map_tensors(constant, values)


def _call_in(context: Callable[[], AbstractContextManager[Any]], fn: Callable[..., Any], *values: Any) -> Any:
    with context():
        return fn(*values)


def _has_shape(buffer: Tensor, shape: torch.Size | None) -> bool:
    return not is_lazy(buffer) and buffer.shape == shape


def _freeze(layer: Any, inputs: tuple[Tensor, ...]) -> None:
    layer.training = False
    if layer.running_mean is None:
        layer.running_mean, layer.running_var = (inputs[0].new_full(inputs[0].shape[1:2], k) for k in (0, 1))


def save_buffers(module: nn.Module) -> Callable[[], None]:
    """Returns a function that restores the buffers and the frozen parameters."""
    slots = [(own := _torch.own_buffers(layer), dict(own)) for layer in module.modules()]
    tensors = chain(module.buffers(), (p for p in module.parameters() if not p.requires_grad))
    values = [(tensor, tensor.detach().clone()) for tensor in tensors if not is_lazy(tensor)]

    def restore() -> None:
        for live, before in slots:
            live.update(before)
        for tensor, value in values:
            if tensor.shape == value.shape:
                overwrite(tensor.data, value)
            else:
                tensor.data = value.clone()

    return restore
