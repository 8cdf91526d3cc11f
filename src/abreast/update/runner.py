"""One rank's model, set up on its device, and the call of a user's function on one piece."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from abreast import _torch, comm
from abreast.buffers import Buffers
from abreast.comm import World
from abreast.data.feed import Feed
from abreast.data.pieces import Batch, Piece
from abreast.data.transfer import cast_batch
from abreast.data.wrappers import Data
from abreast.errors import DataError, SetupError
from abreast.launcher.failures import add_note
from abreast.masters import give_master, without_masters
from abreast.optim import fused
from abreast.optim.gradients import parameters_of
from abreast.optim.wrappers import layers_of
from abreast.output import BUILDING, TRAINING, BatchLoss, Output, Position, as_output, here
from abreast.placement import BorrowedModules, place
from abreast.precision import cast_layers, fp32_outside, working_copies
from abreast.rng import seed_all
from abreast.state import TrainState
from abreast.strategies.base import Strategy, broadcast_tensors
from abreast.strategies.ddp import DDP
from abreast.strategies.mesh import Mesh
from abreast.tasks import Step
from abreast.timer import Timer
from abreast.update.gather import uncut
from abreast.update.pruning import inputs_without
from abreast.update.recomputing import modules_to_recompute, recomputing
from abreast.update.undo import Undo
from abreast.update.work import Work

NOTHING: AbstractContextManager[Any] = nullcontext()
# The CPU and MPS raise a plain RuntimeError. The last is MPS's refusal of one tensor that is too large.
OUT_OF_MEMORY = ("can't allocate memory", "MPS backend out of memory", "Invalid buffer size")
NO_BATCH = "The step's batch is None, as it is when `fit` gets no data. If it needs one, call fit(loader, ...)."


class ModelRunner:
    """What training and evaluation share: set-up, and a forward pass with the piece's seed and the run's precision."""

    def __init__(self, state: TrainState, strategy: Strategy, world: World) -> None:
        self.state, self.world, self.formats = state, world, state.config.formats
        self.timer = Timer(world.device)
        self.lazy = bool(_count_lazy(state))
        self._built: set[str | None] = set()
        """The tasks that have had their call to build lazy modules. None stands for evaluation."""
        self.mesh = Mesh(world, strategy.model_parallel_size)
        self.strategy = copy.copy(strategy)  # the user's object only holds the options
        self._borrowed, self._first_step = BorrowedModules(state.module, state.optimizers.values()), state.step
        self._places = (self.formats.stored or world.device.type != "cpu") and not comm.shares_process(world)
        self._borrowed.note(state.step_modules() if self._places else [])
        shapes = _shapes(state)
        self.strategy.setup(state, self.mesh)
        if not hasattr(self.strategy, "runtime"):
            raise SetupError(f"{type(strategy).__name__}.setup must call super().setup(state, mesh).")
        if changed := _shapes(state).items() - shapes.items():
            raise SetupError(
                f"The strategy changed the name or the shape of {min(changed)[0]!r}, so checkpoints would not hold "
                "the whole model. Keep the model's keys, and make each shard a DTensor."
            )
        self.runtime = self.strategy.runtime
        copied = bool(self.formats.working) or not self.strategy.replicated
        optimizers, execution, bitwise = state.optimizers.values(), state.config.execution, state.config.bitwise
        self.buffers = Buffers(state.module, self.mesh.data, self.runtime, optimizers, execution, copied, bitwise)
        self.undo = Undo(state, world)
        self.seeds = True
        self.events: list[tuple[str, str]] = []
        """Names and messages for the next result."""
        self.feeds: dict[int, tuple[Data, Feed]] = {}
        """The feeds of validation loaders with persistent workers, with the loader, whose id must stay taken."""
        self._halved = self._ran = self._compiled_ran = False
        self._compiled: list[torch.nn.Module] = []
        if (options := state.config.compile_options) is not None:
            self._compiled = [root for root in state.model.roots if not _torch.is_compiled(root)]
            for root in self._compiled:
                _torch.set_compiled_call(root, self._noting_use(_torch.compiled_call(root, options)))
        self._half_layers = cast_layers(state.module, self.formats) if self.formats.half else []
        self._working = ExitStack()
        self._recomputing = ExitStack()
        recomputed = modules_to_recompute(state.model, state.config.activation_checkpointing)
        self._recomputing.enter_context(recomputing(recomputed))
        self._unmastered = without_masters(state.module, self.formats)

    def _noting_use(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            self._compiled_ran = True
            return compiled(*args, **kwargs)

        return call

    def bring(self, function: Step | None) -> None:
        """Moves and casts the modules that a function uses, as the set-up did for the run's own steps."""
        if function is not None and self._places:
            self._borrowed.bring(function, self.world.device, self.formats)

    def follow_unfreezing(self) -> None:
        """Gives a float32 master to each half parameter that was frozen at the set-up, and is trained now."""
        for parameter in [each for each in self._unmastered if each.requires_grad]:
            give_master(parameter, self._unmastered.pop(parameter))

    def close(self) -> None:
        state = self.state
        while self.feeds:
            self.feeds.popitem()[1][1].close()
        if self._compiled and self._ran and not self._compiled_ran:
            self.world.warn(
                "compile=True had no effect, because the step never calls the model itself. Call `model(...)`, or put "
                "@torch.compile on the method that the step uses."
            )
        for root in self._compiled:
            _torch.set_compiled_call(root, None)
        self._recomputing.close()
        self.strategy.close()
        self._borrowed.give_back(trained=state.step != self._first_step)
        for parameter in state.named_parameters().values():
            parameter.grad = None
        for optimizer in state.optimizers.values():
            fused.counters_to_host(layers_of(optimizer)[-1])
        if self.formats.afterwards != self.formats:
            place([state.module], state.optimizers.values(), None, self.formats.afterwards)

    def feed(self, data: Data, training: bool) -> Feed:
        """What cuts the loader's batches into pieces, and deals them to the data-parallel ranks."""
        move: Callable[[Any], Any] | None = None if self.world.device.type == "cpu" else self.runtime.move
        dtype = self.formats.stored
        if dtype and not self.formats.fp32_outside:
            move = lambda piece: cast_batch(self.runtime.move(piece), dtype, self.world.device)  # noqa: E731
        feed = Feed(data, self.mesh.data, seed=self.state.seed, training=training, move=move)
        feed.check_ranks_agree()
        return feed

    def piece_context(self) -> AbstractContextManager[Any]:
        """The context for one piece's forward and backward passes."""
        formats, on_cpu = self.formats, self.world.device.type == "cpu"
        if on_cpu and not self._half_layers and self.mesh.data is self.world:
            return NOTHING
        stack = ExitStack()
        if self.mesh.data is not self.world:  # a gather in the step must see each piece once
            stack.enter_context(comm.using(self.mesh.data))
        if not on_cpu:
            # torch would run backward on a thread per device, where `position()` and this rank's world are not set.
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        if formats.working:
            stack.enter_context(self._working).enter_context(working_copies(self._half_layers, formats))
        if formats.half:
            stack.enter_context(fp32_outside(self.state.model.roots, self._half_layers, formats.half))
        return stack

    @contextmanager
    def masters(self) -> Iterator[None]:
        """Inside a piece's context: the model holds its master weights and buffers, not their half copies."""
        self._working.close()
        yield
        if self.formats.working:
            self._working.enter_context(working_copies(self._half_layers, self.formats))

    def training_forward(self, work: Work, piece: Piece) -> Output | None:
        began = self.timer.mark()
        data = piece.load()
        self.timer.add("data", began)
        if self.undo.unconfirmed:
            self.undo.confirm()
        try:
            output = self.forward(work.function, data, work.position(piece), (TRAINING, work.step, work.turn))
        except (TypeError, AttributeError) as error:
            if data is None and "NoneType" in str(error):
                add_note(error, NO_BATCH)
            raise
        if self.undo.unconfirmed:
            self.undo.confirm()
        return as_output(output)

    def forward(self, step: Step, data: Any, position: Position, seed_path: tuple[int, ...]) -> Any:
        """Runs the user's function. The position stays set for the backward pass; the caller clears it."""
        device = self.world.device
        if self.seeds:
            seed_all(self.state.seed, *seed_path, position.piece, device=device)
        here.position, self._ran = position, True
        self.world.member.pieces += 1  # progress, for `comm.watching`
        watch = self.state.watch
        try:
            with watch("training" if position.training else "evaluation") if watch else NOTHING:
                if self.formats.autocast is None:
                    return self.strategy.forward(step, data)
                with torch.autocast(device.type, self.formats.autocast):
                    return self.strategy.forward(step, data)
        except ValueError as error:
            if "Expected more than 1 value per channel" not in str(error):
                raise
            raise DataError(
                f"A piece of {position.size} sample reached a BatchNorm layer, which needs at least two ({error}). "
                "Give the loader drop_last=True if only its last batch is short; otherwise use larger pieces, or "
                "abreast.sync_batchnorm(model) for statistics over all processes."
            ) from error

    def backward_inputs(self, loss: torch.Tensor, work: Work) -> list[Any] | None:
        """The leaves to differentiate for, or None for all. Other tasks' gradients would only be thrown away."""
        if len(self.state.tasks) == 1 or not isinstance(self.strategy, DDP):  # another strategy may wait for them
            return None
        others = {id(each) for optimizer in self.state.optimizers.values() for each in parameters_of(optimizer)}
        others.difference_update(map(id, work.parameters))
        return inputs_without(loss, lambda leaf: id(leaf) in others and not self._has_users_hook(leaf))

    def _has_users_hook(self, parameter: torch.Tensor) -> bool:
        before, after = _torch.gradient_hooks(parameter)
        return bool(before) or any(getattr(hook, "__self__", None) is not self.strategy for hook in after)

    def build_for_training(self, work: Work) -> bool:
        """Builds the lazy modules that a task's step runs, before its first batch. Returns whether it tried to."""
        if tries := work.task.name not in self._built:
            piece = next(iter(work.batch.pieces))
            self._build(work.task.name, work.function, piece, work.position(piece))
        unbuilt = {id(each) for each in work.parameters if is_lazy(each) and each.requires_grad}
        if unbuilt and self.mesh.data.size > 1:
            name = next(name for name, each in self.state.named_parameters().items() if id(each) in unbuilt)
            raise SetupError(
                f"The lazy parameter {name!r} has no shape, because the step did not use it on the first batch, in "
                "eval mode. The processes need its shape to exchange gradients. Call its layer once before training."
            )
        return tries

    def build_for_evaluation(self, step: Step, piece: Piece, position: Position) -> None:
        if not self._built:
            self._build(None, step, piece, position)

    def follow_loaded_state(self) -> None:
        """A task that has run before the checkpoint must not get another call to build its modules."""
        self.lazy = bool(_count_lazy(self.state))
        self._built = {task.name for task in self.state.tasks if task.every <= self.state.step}

    def _build(self, task: str | None, step: Step, piece: Piece, position: Position) -> None:
        """Gives lazy modules their shapes, and the same first weights on any number of ranks."""
        seed_path = (BUILDING, _count_lazy(self.state)) if self._built else (BUILDING,)
        self._built.add(task)
        try:
            with self.state.model.evaluating(), torch.no_grad(), comm.taking_part(self.world, not piece.filler):
                first = position._replace(piece=0).in_batch_of(position)
                self.forward(lambda model, data: _with_loss(step(model, data)), piece.load(), first, seed_path)
        finally:
            here.position = None
        self.lazy = bool(_count_lazy(self.state))
        if self.world.size > 1:
            broadcast_tensors(self.state, self.world)

    def can_retry(self, error: BaseException) -> bool:
        """Whether this error only means that the pieces must be smaller."""
        if not (isinstance(error, RuntimeError) and self.state.config.auto_size):
            return False
        return isinstance(error, torch.OutOfMemoryError) or any(words in str(error) for words in OUT_OF_MEMORY)

    def halve(self, batch: Batch) -> Batch:
        """After memory ran out on some rank: the batch in smaller pieces."""
        largest = batch.largest or -(-batch.size // batch.count)
        if largest <= 1:
            raise torch.OutOfMemoryError(
                'Memory ran out even with pieces of one sample. Use shorter samples, a lower precision or "fsdp".'
            )
        self.state.micro_batch_size = size = (largest + 1) // 2
        self._halved = True
        self.events.append(("micro_batch_size", f"Memory ran out, so micro_batch_size is now {size}."))
        if self.world.device.type != "cpu":
            torch.get_device_module(self.world.device).empty_cache()
        return batch.recut(size)

    def announce_size(self) -> None:
        """Once a batch has fitted: warns if its pieces had to be halved."""
        if self._halved:
            self._halved, size = False, self.state.micro_batch_size
            self.world.warn(
                f'micro_batch_size="auto" settled on {size} after memory ran out. Pass micro_batch_size={size} to get '
                "this result on other hardware."
            )

    def take_events(self) -> tuple[tuple[str, str], ...]:
        if not self.events:
            return ()
        self.announce_size()
        events, self.events = self.events, []
        return tuple(events)


def _with_loss(result: object) -> object:
    """The function of a BatchLoss may use lazy modules too."""
    return uncut(result, training=False) if isinstance(getattr(result, "loss", result), BatchLoss) else result


def _count_lazy(state: TrainState) -> int:
    return sum(map(is_lazy, (*state.module.parameters(), *state.module.buffers())))


def _shapes(state: TrainState) -> dict[str, torch.Size]:
    return {name: value.shape for name, value in state.model.parameters().items() if not is_lazy(value)}
