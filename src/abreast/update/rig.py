"""One rank's model, set up on its device, and the running of a user's function on one piece."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from abreast import comm
from abreast.comm import World
from abreast.data.feed import Feed
from abreast.data.transfer import to_device
from abreast.errors import DataError
from abreast.optim import fused
from abreast.optim.wrappers import layers_of
from abreast.output import Position, here
from abreast.precision import cast_floats, cast_layers, fp32_outside, working_copies
from abreast.rng import seed_all
from abreast.strategies.placing import place
from abreast.update import state
from abreast.update.clock import Clock
from abreast.update.recipe import Recipe

# The first number of a seed's path says what the random numbers are for.
TRAINING, EVALUATION, BUILDING, CALLBACKS = range(4)
NOTHING: AbstractContextManager[Any] = nullcontext()
CPU = torch.device("cpu")
# The CPU and MPS raise a plain RuntimeError. The last is MPS's refusal of one tensor that is too large.
OUT_OF_MEMORY = ("can't allocate memory", "MPS backend out of memory", "Invalid buffer size")


class Rig:
    """Set-up, in its one order: place or shard the model, take rank 0's state, compile."""

    def __init__(self, recipe: Recipe, world: World, seed: int) -> None:
        self.recipe, self.settings, self.world = recipe, recipe.settings, world
        self.model, self.formats = recipe.model, recipe.settings.formats
        self.seed = seed
        self.seeds = True
        self.micro_batch_size = self.settings.micro_batch_size
        self.notes: list[tuple[str, str]] = []
        """Events, by name and message, that the next result will carry."""
        self.clock = Clock(world.device)
        self.replica = self.settings.strategy._replicate(recipe.job, world)
        self.lazy = any(map(is_lazy, (*self.model.module.parameters(), *self.model.module.buffers())))
        self.replica.place()
        if world.size > 1 and not recipe.job.alike:
            self._follow_main()
        self.replica.shard(self.seed)
        self.compiled, self.compiled_ran, self.ran = [], False, False
        if self.settings.compile is not None:
            self.compiled = [root for root in self.model.roots if root._compiled_call_impl is None]
            for root in self.compiled:
                root._compiled_call_impl = self._noting_use(_compiled(root, self.settings.compile))
        self.half = self.formats.working or (self.formats.stored if self.formats.fp32_outside else None)
        self.layers = cast_layers(self.model.module, self.formats) if self.half else []

    def _follow_main(self) -> None:
        self.replica.broadcast()
        shared = None
        if self.world.is_main and self.replica.replicated:
            shared = to_device(state.training_state(self.recipe), CPU)
        self.seed, shared = self.world.broadcast_object((self.seed, shared))
        if shared is not None and not self.world.is_main:
            state.load_training_state(self.recipe, shared)

    def _noting_use(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            self.compiled_ran = True
            return compiled(*args, **kwargs)

        return call

    def close(self) -> None:
        if self.compiled and self.ran and not self.compiled_ran:
            self.world.warn(
                "compile=True had no effect, because the step never calls the model itself. Call `model(...)`, or put "
                "@torch.compile on the method that the step uses."
            )
        for root in self.compiled:
            root._compiled_call_impl = None
        self.replica.release()
        for parameter in self.model.module.parameters():
            parameter.grad = None
        for optimizer in self.recipe.optimizers.values():
            fused.counters_to_host(layers_of(optimizer)[-1])
        if self.formats.fp32_outside and not self.formats.working:
            place(
                [self.model.module], self.recipe.optimizers.values(), None, self.formats._replace(stored=torch.float32)
            )

    def feed(self, data: Any, training: bool) -> Feed:
        move: Callable[[Any], Any] | None = None if self.replica.device.type == "cpu" else self.replica.move
        dtype = self.formats.stored
        if dtype and not self.formats.fp32_outside:
            move = lambda piece: cast_floats(self.replica.move(piece), dtype)  # noqa: E731
        feed = Feed(data, self.world, seed=self.seed, training=training, move=move)
        feed.check_ranks_agree()
        return feed

    def around_piece(self) -> AbstractContextManager[Any]:
        """The context for one piece's forward and backward passes."""
        on_cpu = self.replica.device.type == "cpu"
        if on_cpu and not self.half:
            return NOTHING
        stack = ExitStack()
        if not on_cpu:
            # torch would run backward on a thread per device, where `position()` and this rank's world are not set.
            # It also has no such thread for an XLA core that was opened after the first backward pass.
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        if self.formats.working:
            stack.enter_context(working_copies(self.layers, self.formats.working))
        if self.half:
            stack.enter_context(fp32_outside(self.model.roots, self.layers, self.half))
        return stack

    def forward(
        self, step: Callable[..., Any], data: Any, position: Position, path: tuple[int, ...], last: bool
    ) -> Any:
        """Runs the user's function. The position stays set for the backward pass; the caller clears it."""
        if self.seeds:
            seed_all(self.seed, *path, position.piece, device=self.replica.device)
        here.position, self.ran = position, True
        try:
            if self.formats.autocast is None:
                return self.replica.forward(step, data, last)
            with torch.autocast(self.replica.device.type, self.formats.autocast):
                return self.replica.forward(step, data, last)
        except ValueError as error:
            if "Expected more than 1 value per channel" not in str(error):
                raise
            raise DataError(
                f"A piece of {position.size} sample reached a BatchNorm layer, which needs at least two ({error}). "
                "Give the loader drop_last=True if only its last batch is short; otherwise use larger pieces, or "
                "abreast.sync_batchnorm(model) for statistics over all processes."
            ) from error

    def materialise(self, step: Callable[..., Any], piece: Any, position: Position) -> None:
        """Gives lazy modules their shapes, and the same first weights on any number of ranks."""
        self.lazy = False
        try:
            with self.model.evaluating(), torch.no_grad(), comm.taking_part(self.world, not piece.filler):
                self.forward(step, piece.load(), position._replace(piece=0), (BUILDING,), True)
        finally:
            here.position = None
        if self.world.size > 1:
            self.replica.broadcast()

    def halve(self, batch: Any) -> Any:
        """After memory ran out on some rank: the batch in smaller pieces."""
        largest = -(-batch.size // batch.count)
        if largest <= 1:
            raise torch.OutOfMemoryError(
                'Memory ran out even with pieces of one sample. Use shorter samples, a lower precision or "fsdp".'
            )
        self.micro_batch_size = (largest + 1) // 2
        self.notes.append(("micro_batch_size", f"Memory ran out, so micro_batch_size is now {self.micro_batch_size}."))
        if self.replica.device.type not in ("cpu", "xla"):
            torch.get_device_module(self.replica.device).empty_cache()
        return batch.recut(self.micro_batch_size)

    def announce_size(self) -> None:
        self.world.warn(
            f'micro_batch_size="auto" settled on {self.micro_batch_size} after memory ran out. Pass '
            f"micro_batch_size={self.micro_batch_size} to get this result on other hardware."
        )

    def survives(self, error: RuntimeError) -> bool:
        """Whether this error only means that the pieces must be smaller."""
        exhausted = isinstance(error, torch.OutOfMemoryError) or any(words in str(error) for words in OUT_OF_MEMORY)
        return exhausted and self.settings.auto_size


def _compiled(module: torch.nn.Module, options: dict[str, Any]) -> Callable[..., Any]:
    """What `module.compile` installs. With no wrapper, attributes and keys stay as they are."""
    if not type(module).forward.__module__.startswith("torch."):
        return torch.compile(module._call_impl, **options)

    def call(*args: Any, **kwargs: Any) -> Any:  # the compiler never starts in torch's own code, such as Sequential's
        return module._call_impl(*args, **kwargs)

    return torch.compile(call, **options)
