"""The live objects of a run, and its position."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from abreast import tree
from abreast._torch import is_persistent, own_buffers, own_modules, release_weak_references
from abreast.buffers import BuiltShapes
from abreast.checkpoint.shard_folder import Share
from abreast.checkpoint.stored import TensorShards
from abreast.config import Config, is_stateful
from abreast.data.tokens import Tokens
from abreast.errors import SetupError
from abreast.history import History
from abreast.model import Model, unwrapped
from abreast.optim.gradients import parameters_of
from abreast.optim.ownership import check_ownership
from abreast.placement import CPU
from abreast.precision import LossScale
from abreast.references import modules_used_by
from abreast.stats import Means, TokenCount
from abreast.tasks import Step, Task, check_optimizers, make_tasks, named_optimizers, named_schedules

Place = tuple[str, str]
"""The prefix of a layer's keys, and one of its attributes."""


class TrainState:
    """The model, optimizers and schedulers, the position in the run, the epoch's sums and the user's own state.

    A Trainer keeps one for its whole life. saving.py turns it into a dict, and loading.py and takeover.py read that.
    """

    def __init__(self, config: Config) -> None:
        self.config = config
        self.seed = torch.initial_seed() if config.seed is None else int(config.seed)
        size = config.micro_batch_size
        self.micro_batch_size = size if isinstance(size, Tokens) else None if size in (None, "auto") else int(size)
        self.arithmetic: dict[str, Any] | None = None
        """With `bitwise`, what else decides the run's bits, such as its thread count. See update/bitwise.py."""
        self.loss_scale = LossScale(config.formats.loss_scale)
        self.skips: dict[str, int] = {}
        """How many steps in a row were skipped, by task."""

        self.step = self.epoch = self.batch = 0
        """How many batches, epochs and batches of this epoch are finished."""
        self.tokens = TokenCount()
        self.late_steps = 0
        """How many optimizer steps this process's schedulers have followed only later, as they do with no reads."""
        self.closing_epoch = False
        """Whether the epoch that was just counted as finished is being validated and reported."""
        self.data_fingerprint: dict[str, Any] | None = None
        """None until the first training data is opened."""
        self.stream_position: dict[str, Any] = {}
        self.phase: dict[str, Any] | None = None
        """Where `fit(new_data=...)` last began its data, and what tells that data apart. See phases.py."""
        self.resumed = False
        """Whether a checkpoint was just loaded, so that the data must be the one that it was trained on."""

        self.means = Means()
        """This epoch's losses and logs."""
        self.log_owners: dict[str, list[str]] = {}
        """With several steps, for each name in `Output.logs`, the steps that have logged it."""
        self.metric_states: dict[str, Any] | None = None
        self.last_epoch: dict[str, float] = {}
        self.history = History()
        self.provisional = False
        """Whether the history's last row is from an unfinished epoch, and is dropped if the run goes on."""
        self.due_row: str | None = None
        """The kind of row whose validation a signal has cut short. The next `fit` begins with it."""
        self.at_goal = False
        """Whether the last `fit` returned without passing its goal."""

        self.modes_restored = False
        """Whether this `fit` took the layers' modes from a checkpoint, so that they are the ones to train in."""

        self.attached = False
        self.built_shapes = BuiltShapes()
        self.pending_model: dict[str, Any] = {}
        """What workers made of a model that this process has not built."""
        self.pending_writes: dict[Place, Any] = {}
        """What their evaluations have changed in it since: a `Write`, or a layer's plain value."""
        self.written: frozenset[Place] = frozenset()
        """The tensors that those have changed. A model that has no weights yet must not get these from a file."""
        self.same_on_all_ranks = False
        """Whether all ranks were made from one copy, so that they need not take rank 0's state."""
        self.needed_afterwards = True
        """Whether this rank's model is used after the call, so that a sharded one must be gathered."""
        self.needed_after_failure = True
        self.may_stay_on_disk = False
        """Whether nobody holds the model, so that its shards may be written in place of being gathered."""
        self.on_disk: dict[str, TensorShards] = {}
        """The values of parameters that are not in memory, by name. Their moments and averages are TensorShards too."""
        self.shard_folder: Share | None = None
        """Where the last call has written some, until the Trainer has taken charge of it."""
        self.home = CPU
        """Where a sharded model was, and goes back to."""
        self.built_on_meta = False
        self.base: dict[str, str] | None = None
        """For `Checkpoint(frozen=False)`, the fingerprints of the parameters as the script built them."""
        self.layer_attributes: dict[tuple[str, str], Any] = {}
        """For a model that a function builds, the plain values that workers have set, by layer and name."""
        self.before_evaluating: Callable[[], None] | None = None
        """Is called before each batch of a fit's validation, which it may end by raising."""
        self.watch: Callable[[str], AbstractContextManager[None]] | None = None
        """Goes around the step and the loading of a batch, on a worker that must learn what they change."""

    def attach(
        self, model: object, optimizer: object, scheduler: object, steps: Mapping[str, Step] | None = None
    ) -> None:
        """Takes the user's objects, and checks them against each other and the options.

        `steps` are the user's own, where those of the options only wrap them.
        """
        self.model = Model(model)
        on_meta = any(parameter.is_meta for parameter in self.module.parameters())
        self.built_on_meta |= on_meta
        if self.built_on_meta:
            release_weak_references(self.module)
        if on_meta and (load := getattr(self.config.strategy, "load_configuration", None)):
            load(self.module)
        self.built_shapes.attach(self.model)
        self.optimizers = named_optimizers(optimizer)
        self.schedules = named_schedules(scheduler, self.optimizers)
        self.tasks = make_tasks(self.optimizers, self.config.steps, self.config.clip, self.config.every)
        check_ownership(self.optimizers, self.module, (steps or self.config.steps).values())
        check_optimizers(self.optimizers, self.tasks, self.config.formats.stored)
        self._check_average()
        formats, dtypes = self.config.formats, {p.dtype for p in self.named_parameters().values()}
        self.uses_fp16 = formats.uses_fp16 or (formats.stored is None and torch.float16 in dtypes)
        """Whether some gradients are computed in fp16, whose range is small."""
        self.attached = True

    @property
    def module(self) -> nn.Module:
        """The model as one module."""
        return self.model.module

    @property
    def current_epoch(self) -> int:
        """The epoch that a validation, a row of the history or a record made now belongs to."""
        return self.epoch - self.closing_epoch

    @property
    def has_row(self) -> bool:
        """Whether the history has a row for this step."""
        return bool(self.history) and self.history[-1]["step"] == self.step

    def named_parameters(self) -> dict[str, Tensor]:
        """The model's parameters, and those that only an optimizer holds."""
        named = self.model.parameters()
        known = set(map(id, named.values()))
        for name, optimizer in self.optimizers.items():
            for index, parameter in enumerate(parameters_of(optimizer)):
                if id(parameter) not in known:
                    known.add(id(parameter))
                    named[f"optimizer/{name}/{index}"] = parameter
        return named

    def with_outsiders(self, parameters: list[Tensor]) -> list[Tensor]:
        """The model's `parameters`, and then those that only an optimizer holds."""
        held = (parameter for optimizer in self.optimizers.values() for parameter in parameters_of(optimizer))
        return list({id(parameter): parameter for parameter in (*parameters, *held)}.values())

    def step_modules(self, *others: Step | None) -> list[nn.Module]:
        """The modules that the step functions and `others` refer to by name, such as a loss with class weights."""
        return modules_used_by(*self.config.steps.values(), *self.config.eval_steps.values(), *others)

    def stateful_callbacks(self) -> dict[str, Any]:
        """Those with a state, named by class and place among their kind, so that adding another keeps the names."""
        seen: Counter[str] = Counter()
        named = {}
        for callback in filter(is_stateful, self.config.callbacks):
            kind = type(callback).__name__
            named[f"{kind}/{seen[kind]}"] = callback
            seen[kind] += 1
        return named

    def left_on_disk(self) -> list[TensorShards]:
        parts: list[Any] = [self.pending_model.get(key) for key in ("transient on disk", "optimizers", "average")]
        if self.attached:
            average = self.config.average and self.config.average.averages
            parts = [self.on_disk, [list(optimizer.state.values()) for optimizer in self.optimizers.values()], average]
        return tree.leaves(parts, TensorShards)

    @contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        """Inside, `seed` stands in for the run's."""
        before, self.seed = self.seed, int(seed)
        try:
            yield
        finally:
            self.seed = before

    # The moving average

    def averaged_tensors(self, models: Sequence[str] = ()) -> dict[str, Tensor]:
        """The parameters and buffers that `average` covers, or those of some of its `models`."""
        named, average = self.named_parameters(), self.config.average
        if average is None or not (average.models or average.buffers):
            return named if average else {}
        layers = self.model.layers()
        if roots := list(map(self._averaged_model, models or average.models)):
            inside = {id(each) for root in roots for each in (*root.parameters(), *root.modules())}
            named = {name: parameter for name, parameter in named.items() if id(parameter) in inside}
            layers = [(prefix, layer) for prefix, layer in layers if id(layer) in inside]
        for prefix, layer in layers if average.buffers else ():
            for name, buffer in own_buffers(layer).items():
                if buffer is not None and is_persistent(layer, name) and _can_be_averaged(buffer):
                    named[prefix + name] = buffer
        return named

    def start_average(self) -> bool:
        """For `EMA(from_initial=True)`, before a step. Returns whether that is done, or a lazy layer is left."""
        assert self.config.average is not None
        self.config.average.start(tensors := self.averaged_tensors())
        return not any(map(is_lazy, tensors.values()))

    def update_average(self, stepped: Sequence[Task], skip: Tensor | None = None) -> None:
        """After a batch in which these tasks stepped. Where the device decides that, `skip` is its flag."""
        if not ((average := self.config.average) and stepped):
            return
        moved = [name for name in average.models if self._is_trained_by(name, stepped)]
        if average.models and not moved:
            return
        tensors = self.averaged_tensors(moved)
        if average.buffers:  # one may be gone
            covered = tensors if moved == average.models else self.averaged_tensors()
            average.averages = {name: each for name, each in average.averages.items() if name in covered}
        # A subclass that warms up its decay may take only the tensors.
        average.update(tensors, *(() if skip is None else (skip,)))

    def _is_trained_by(self, name: str, tasks: Sequence[Task]) -> bool:
        inside = set(map(id, self._averaged_model(name).parameters()))
        optimizers = (optimizer for task in tasks for optimizer in task.optimizers.values())
        return any(id(each) in inside for optimizer in optimizers for each in parameters_of(optimizer))

    def _averaged_model(self, name: str) -> nn.Module:
        layer = self.module
        for part in name.split("."):
            children = {key: child for key, child in own_modules(unwrapped(layer)).items() if child is not None}
            if part not in children:
                raise SetupError(
                    f"EMA(model={name!r}) names no model or submodule: {part!r} is not among {list(children)}. Use a "
                    "key of the dict of models."
                )
            layer = children[part]
        return layer

    def _check_average(self) -> None:
        for name in self.config.average.models if self.config.average else ():
            if not self._is_trained_by(name, self.tasks) and self.optimizers:
                raise SetupError(
                    f"No optimizer holds a parameter of {name!r}, so its average would never move. Name a model that "
                    "is trained: the EMA keeps the averaged copy by itself."
                )

    # Train and eval mode

    def start_training(self, warn: Callable[[str], object]) -> None:
        """Stands in for the `model.train()` with which a plain loop starts."""
        if self.modes_restored:
            return
        if not self.model.train_if_wholly_in_eval_mode():
            if self.step == 0:  # later, the modes may be a callback's choice
                self.model.call_train_overrides()
            return
        held = [parameter for optimizer in self.optimizers.values() for parameter in parameters_of(optimizer)]
        trained = {id(parameter) for parameter in held or self.module.parameters() if parameter.requires_grad}
        if frozen := self.model.frozen_norms_in_train_mode(trained):
            warn(
                f"The whole model was in eval mode, so it was put in train mode. The frozen layer {frozen[0]!r} now "
                "normalises by the batch and updates its running statistics. To keep them, call model.train() before "
                "training, and then .eval() on the frozen part. To have them updated, call only model.train()."
            )

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Inside, the model is in eval mode, and has the averaged weights if those are the ones to evaluate."""
        with ExitStack() as stack:
            if (average := self.config.average) and average.evaluate and average.averages:
                # The average is of the weights as they are in train mode, which `eval` may then edit.
                stack.enter_context(self.model.keeping_modes())
                self.model.train_if_wholly_in_eval_mode()
                stack.enter_context(average.applied(self.averaged_tensors(), self.averaged_tensors))
            stack.enter_context(self.model.evaluating())
            yield


def _can_be_averaged(buffer: Tensor) -> bool:
    return buffer.layout is torch.strided and not (is_lazy(buffer) or buffer.is_nested or buffer.is_quantized)
