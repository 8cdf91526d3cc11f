"""All that the rest of a run depends on, and its one serialisation."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import asdict
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from abreast import tree
from abreast._torch import is_persistent, own_buffers, own_modules, own_parameters, release_weak_references
from abreast.buffers import BuiltShapes
from abreast.checkpoint.matching import check_same_model
from abreast.checkpoint.shard_folder import Share
from abreast.checkpoint.stored import TensorShards
from abreast.config import Config, is_stateful
from abreast.data.tokens import Tokens
from abreast.errors import CheckpointError, SetupError
from abreast.history import History
from abreast.masters import in_kept_dtypes, match_masters
from abreast.model import Model, unwrapped
from abreast.optim.gradients import parameters_of
from abreast.optim.ownership import check_ownership
from abreast.optim.schedules import bare, load_scheduler, save_scheduler
from abreast.optim.state import Shard, load_optimizer, plain_attributes, save_optimizer
from abreast.optim.wrappers import is_torchs, layers_of
from abreast.placement import CPU, make_room, overwrite, place, swap_in
from abreast.precision import LossScale
from abreast.references import modules_used_by
from abreast.stats import Means, TokenCount
from abreast.tasks import Step, Task, check_optimizers, make_tasks, named_optimizers, named_schedules

_REMEDY = "Resume with the same, or start a new run from the checkpoint's weights."

Place = tuple[str, str]
"""The prefix of a layer's keys, and one of its attributes."""


class Write(NamedTuple):
    """The value that `evaluate` or `predict` has left in a tensor of a worker's model."""

    value: Tensor
    is_parameter: bool
    persistent: bool


def _unsharded(full: Tensor, like: Tensor) -> Tensor:
    return full


class TrainState:
    """The model, optimizers and schedulers, the position in the run, the epoch's sums and the user's own state.

    A Trainer keeps one for its whole life. `state_dict` is what a checkpoint holds, what workers start from and what
    they hand back.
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
        self._built_shapes = BuiltShapes()
        self._model_state: dict[str, Any] = {}
        """What workers made of a model that this process has not built."""
        self._writes: dict[Place, Any] = {}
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
        self._built_shapes.attach(self.model)
        self.optimizers = named_optimizers(optimizer)
        self.schedules = named_schedules(scheduler, self.optimizers)
        self.tasks = make_tasks(self.optimizers, self.config.steps, self.config.clip, self.config.every)
        check_ownership(self.optimizers, self.module, (steps or self.config.steps).values())
        check_optimizers(self.optimizers, self.tasks, self.config.formats.stored)
        self._check_average()
        formats, dtypes = self.config.formats, {p.dtype for p in self.named_parameters().values()}
        self.uses_fp16 = formats.uses_fp16 or (formats.stored is None and torch.float16 in dtypes)
        """Whether some gradients are computed in fp16, whose range is small."""
        if self._model_state:
            self._take_model_state(self._model_state)
        writes, self.attached, self._model_state, self._writes = self._writes, True, {}, {}
        self.take_writes(writes)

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

    def _average_options(self) -> dict[str, Any]:
        """Those that decide what the average holds, where they are not the default."""
        if (average := self.config.average) is None:
            return {}
        model = average.models[0] if len(average.models) == 1 else list(average.models)
        options = {"buffers": average.buffers, "model": model, "from_initial": average.from_initial}
        return {name: value for name, value in options.items() if value}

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

    # Saving

    def state_dict(self, *, model: bool = True, user: bool = True, copy_history: bool = True) -> dict[str, Any]:
        """The state, with live tensors. `Engine.synchronize` brings the ranks' parts of it in first.

        The flags leave out the model with its optimizers, and the user's callbacks and `stateful` objects. A
        checkpoint holds all keys but those that start with "transient".
        """
        saved: dict[str, Any] = {
            "seed": self.seed,
            "micro_batch_size": None if isinstance(self.micro_batch_size, Tokens) else self.micro_batch_size,
            **({"bitwise": self.arithmetic} if self.arithmetic else {}),
            "cursor": {
                "step": self.step,
                "epoch": self.epoch,
                "batch": self.batch,
                "data": self.data_fingerprint,
                "stream": self.stream_position,
                "tokens": asdict(self.tokens),
                **({"phase": self.phase} if self.phase else {}),
            },
            "update": {
                "loss_scale": self.loss_scale.state_dict(),
                "weight_per_sample": self.loss_scale.weight_per_sample,
                "weight_per_sample by task": self.loss_scale.weights_by_task(),
                "log_owners": {name: list(owners) for name, owners in self.log_owners.items()},
                "skips": dict(self.skips),
                "means": Means(self.means.sums).sums,
                "metrics": self.metric_states,
            },
            "built shapes": self._built_shapes.state_dict(),
            "last_epoch": self.last_epoch,
            "history": list(self.history) if copy_history else self.history,
            "provisional": self.provisional,
            **({"due row": self.due_row} if self.due_row else {}),
            "transient at goal": self.at_goal,
            "transient origin": (self.built_on_meta, self.base),
            "transient shard folder": self.shard_folder,
            "transient written": self.written,
        }
        if model:
            saved = (self._save_model() if self.attached else self._model_state) | saved
            saved |= {"transient writes": dict(self._writes)} if self._writes else {}
        if user:
            saved["callbacks"] = {name: callback.state_dict() for name, callback in self.stateful_callbacks().items()}
            saved["objects"] = {name: value.state_dict() for name, value in (self.config.stateful or {}).items()}
        return saved

    def _save_model(self) -> dict[str, Any]:
        weights = self.model.weights()
        buffers, omitted = self.module.named_buffers(), self.model.omitted(weights)
        # A model may keep its frozen part out of its state_dict. What training changes must be saved all the same.
        frozen = {key for key, value in omitted.items() if isinstance(value, nn.Parameter) and not value.requires_grad}
        kept = {key: value.detach() for key, value in omitted.items() if key not in frozen}
        saved = {
            "weights": weights,
            **({"omitted": kept} if kept else {}),
            "transient omitted": {key: omitted[key].detach() for key in frozen},
            "transient layer attributes": dict(self.layer_attributes),
            **self.training_state(),
            "transient buffers": {name: value for name, value in buffers if self.model.plain_key(name) not in weights},
            "transient attributes": [plain_attributes(optimizer) for optimizer in self._optimizer_layers()],
            "transient on disk": dict(self.on_disk),
        }
        if absent := [
            name for name, each in (*self.module.named_parameters(), *self.module.named_buffers()) if each.is_meta
        ]:
            for part in saved.keys() & {"weights", "omitted", "transient omitted", "transient buffers"}:
                saved[part] = {
                    key: None if getattr(each, "is_meta", False) else each for key, each in saved[part].items()
                }
        return saved | {"transient on meta": set(absent)}

    def training_state(self) -> dict[str, Any]:
        """The part of `state_dict` that goes with the weights: optimizers, schedulers, modes and the average."""
        parameters, average = self.named_parameters(), self.config.average
        return {
            "optimizers": {name: save_optimizer(optimizer, parameters) for name, optimizer in self.optimizers.items()},
            "schedulers": {
                name: {"kind": type(bare(schedule)).__name__, "state": save_scheduler(bare(schedule))}
                for name, schedule in self.schedules.items()
            },
            "frozen": [name for name, parameter in parameters.items() if not parameter.requires_grad],
            "in eval mode": self.model.in_eval_mode(),
            "outsiders": {name: value.detach() for name, value in parameters.items() if name.startswith("optimizer/")},
            "average": dict(average.averages) if average else {},
            **({"average options": options} if (options := self._average_options()) else {}),
        }

    def stateful_callbacks(self) -> dict[str, Any]:
        """Those with a state, named by class and place among their kind, so that adding another keeps the names."""
        seen: Counter[str] = Counter()
        named = {}
        for callback in filter(is_stateful, self.config.callbacks):
            kind = type(callback).__name__
            named[f"{kind}/{seen[kind]}"] = callback
            seen[kind] += 1
        return named

    def _optimizer_layers(self) -> list[Optimizer]:
        return [layer for optimizer in self.optimizers.values() for layer in layers_of(optimizer)]

    # Loading

    def load_state_dict(self, saved: Mapping[str, Any], shard: Shard) -> None:
        """Resumes from a checkpoint. One that does not fit this run is refused before anything is changed."""
        if (formats := self.config.formats).working or formats.stored:
            match_masters(self.model, saved["weights"], formats)
            saved = {**saved, "weights": in_kept_dtypes(saved["weights"], self.model.weights(), formats)}
        self._check_fits(saved)
        self.load_modes(saved)
        self._built_shapes.fit(saved["weights"], saved.get("built shapes", {}))
        self.model.load_weights(saved["weights"], shard)
        self._load_omitted(saved.get("omitted", {}), shard)
        self.load_training_state(saved, shard)
        self._load_progress(saved)
        self._load_objects(saved)
        self.resumed = True

    def take_over(self, saved: Mapping[str, Any], *, users: bool = True) -> None:
        """Takes the `state_dict` of this same run in another process, whose model may have been cast or resized.

        Without `users`, it leaves out what `load_users_state` has taken already.
        """
        self._load_progress(saved)
        if users:
            self._load_objects(saved)
        if "weights" in saved and self.attached:
            self._take_model_state(saved if users else {**saved, "schedulers": {}})
        elif "weights" in saved:
            self._model_state = {key: value for key, value in saved.items() if key not in ("callbacks", "objects")}
            if average := self.config.average:  # the user holds it, and may never ask for the model
                average.averages = dict(saved["average"])
        if "weights" in saved:
            self._writes = {}
        self.take_writes(saved.get("transient writes", {}))

    @torch.no_grad()
    def take_writes(self, writes: Mapping[Place, Any]) -> None:
        """Repeats what `evaluate` or `predict` did to a worker's model, or does so once the model is built."""
        self.written = self.written.union(writes)
        if not self.attached:
            self._writes = {**self._writes, **writes}
            return
        layers = dict(self.model.layers()) if writes else {}
        for (prefix, name), write in writes.items():
            if prefix in layers and isinstance(write, Write):
                _put(layers[prefix], name, write, next(self.module.parameters(), write.value).device)
            elif prefix in layers:
                vars(layers[prefix])[name] = self.layer_attributes[prefix, name] = write

    def load_users_state(self, saved: Mapping[str, Any]) -> None:
        """The callbacks, the `stateful` objects and the schedulers, whose loading may run any code."""
        self._load_objects(saved)
        if self.attached:
            self._load_schedulers(saved.get("schedulers", {}))

    def loads_in_its_own_way(self) -> bool:
        """Whether code that is not torch's runs, and so may fail, while `take_over` overwrites the weights."""
        own_optimizer = not all(map(is_torchs, self.optimizers.values()))
        return own_optimizer or self.model.loads_in_its_own_way() or self.model.switches_in_its_own_way()

    @contextmanager
    def keeping_progress_on_error(self) -> Iterator[None]:
        parts = (self, self.loss_scale, self._built_shapes)
        before, rows = [dict(vars(part)) for part in parts], list(self.history)
        try:
            yield
        except BaseException:
            for part, attributes in zip(parts, before, strict=True):
                vars(part).update(attributes)
            self.history[:] = rows
            raise

    def _load_progress(self, saved: Mapping[str, Any]) -> None:
        cursor, update = saved["cursor"], saved["update"]
        self.seed = saved["seed"]
        self._built_shapes.load_state_dict(saved.get("built shapes", {}))
        if self.config.auto_size:
            self.micro_batch_size = saved["micro_batch_size"]
        if self.config.bitwise:
            self.arithmetic = saved.get("bitwise", self.arithmetic)
        self.step, self.epoch, self.batch = cursor["step"], cursor["epoch"], cursor["batch"]
        self.data_fingerprint, self.stream_position = cursor["data"], cursor["stream"]
        self.phase = cursor.get("phase")
        self.tokens = TokenCount(**cursor.get("tokens", {"total": None, "before": None} if self.step else {}))
        self.loss_scale.load_state_dict(update["loss_scale"])
        if not self.attached or self.uses_fp16:
            self.loss_scale.load_weights(update["weight_per_sample"], update.get("weight_per_sample by task", {}))
        self.log_owners = {name: list(owners) for name, owners in update.get("log_owners", {}).items()}
        self.skips, self.means, self.metric_states = dict(update["skips"]), Means(update["means"]), update["metrics"]
        self.last_epoch, self.at_goal = dict(saved["last_epoch"]), saved.get("transient at goal", False)
        self.due_row, self.written = saved.get("due row"), saved.get("transient written", self.written)
        if "transient origin" in saved:
            (on_meta, self.base), self.shard_folder = saved["transient origin"], saved["transient shard folder"]
            self.built_on_meta |= on_meta
        if "history" in saved:
            self.history[:], self.provisional = [dict(row) for row in saved["history"]], saved["provisional"]

    def _load_objects(self, saved: Mapping[str, Any]) -> None:
        if "callbacks" in saved:
            for name, callback in self.stateful_callbacks().items():
                if name in saved["callbacks"]:
                    callback.load_state_dict(saved["callbacks"][name])
            for name, value in (self.config.stateful or {}).items():
                value.load_state_dict(saved["objects"][name])

    def _load_schedulers(self, saved: Mapping[str, Any]) -> None:
        for name, scheduler in saved.items():
            load_scheduler(bare(self.schedules[name]), scheduler["state"])

    @torch.no_grad()
    def _load_omitted(self, values: Mapping[str, Tensor], shard: Shard) -> None:
        live = self.model.omitted({}) if values else {}
        for key in live.keys() & values.keys():
            overwrite(live[key], shard(values[key], live[key]))

    def load_modes(self, saved: Mapping[str, Any]) -> None:
        """It comes before the weights and `requires_grad`, since a layer's `train` may change those."""
        self.model.set_modes(self.model.modes_with(saved["in eval mode"]))

    def load_frozen(self, saved: Mapping[str, Any]) -> None:
        frozen = set(saved["frozen"])
        for name, parameter in self.named_parameters().items():
            if parameter.requires_grad == (name in frozen):
                parameter.requires_grad_(name not in frozen)

    @torch.no_grad()
    def load_training_state(self, saved: Mapping[str, Any], shard: Shard = _unsharded) -> None:
        self.load_modes(saved)
        parameters = self.named_parameters()
        for name, value in saved["outsiders"].items():
            parameters[name].copy_(shard(value, parameters[name]))
        self.load_frozen(saved)
        # Schedulers come first, because loading one may set its optimizer's rates.
        self._load_schedulers(saved["schedulers"])
        for name, optimizer in self.optimizers.items():
            load_optimizer(optimizer, saved["optimizers"][name], parameters, shard)
        if average := self.config.average:
            # A buffer that the step registers may not be there yet.
            live, device = self.averaged_tensors(), next((each.device for each in parameters.values()), CPU)
            average.averages = {
                name: value
                if isinstance(value, TensorShards)
                else shard(value, live.get(name, value)).to(live[name].device if name in live else device, copy=True)
                for name, value in saved["average"].items()
            }

    def _take_model_state(self, saved: Mapping[str, Any]) -> None:
        formats, weights = self.config.formats, saved["weights"]
        self._built_shapes.fit(weights, saved["built shapes"])
        make_room(self.model, weights, saved["transient on meta"])
        if formats.stored:
            place([self.module], self.optimizers.values(), None, formats.afterwards)
            match_masters(self.model, weights | saved["transient on disk"], formats)
        self.layer_attributes = dict(saved.get("transient layer attributes", {}))
        layers = dict(self.model.layers()) if self.layer_attributes else {}
        for (prefix, name), value in self.layer_attributes.items():
            if prefix in layers:
                vars(layers[prefix])[name] = value
        self.load_modes(saved)
        if changed := sorted(weights.keys() ^ self.model.weights().keys()):
            raise SetupError(
                f"The workers added or removed {changed[:5]}, which cannot be repeated in this process. Change the "
                "model's layers between two calls of `fit`, or train under `abreast run`."
            )
        self._check_optimizers(saved["optimizers"])
        live = self.model.weights() if saved["transient on meta"] else {}
        absent = {key: value for key, value in live.items() if weights[key] is None and isinstance(value, Tensor)}
        self.model.load_weights(weights | absent, _unsharded)
        omitted = {**saved.get("omitted", {}), **saved["transient omitted"]}
        self._load_omitted({key: value for key, value in omitted.items() if value is not None}, _unsharded)
        self.on_disk = dict(saved["transient on disk"])
        self.load_training_state(saved)
        for optimizer, attributes in zip(self._optimizer_layers(), saved["transient attributes"], strict=True):
            vars(optimizer).update(attributes)
        with torch.no_grad():
            for name, buffer in self.module.named_buffers():
                value = saved["transient buffers"].get(name)
                if value is not None and value.shape == buffer.shape:
                    overwrite(buffer, value)
        for parameter in self.named_parameters().values():
            parameter.grad = None

    def left_on_disk(self) -> list[TensorShards]:
        parts: list[Any] = [self._model_state.get(key) for key in ("transient on disk", "optimizers", "average")]
        if self.attached:
            average = self.config.average and self.config.average.averages
            parts = [self.on_disk, [list(optimizer.state.values()) for optimizer in self.optimizers.values()], average]
        return tree.leaves(parts, TensorShards)

    def _check_optimizers(self, saved: Mapping[str, Any]) -> None:
        """Finds what would fail in loading them, before any weight is overwritten."""
        known = self.named_parameters()
        for name, optimizer in self.optimizers.items():
            groups, theirs = [len(group["params"]) for group in optimizer.param_groups], saved[name]["parameters"]
            added = [key for keys in theirs[len(groups) :] for key in keys]
            if list(map(len, theirs[: len(groups)])) != groups or not known.keys() >= set(added):
                raise SetupError(
                    "The workers changed which parameters an optimizer's groups hold, which cannot be repeated in this "
                    "process. Add parameters of the model with `add_param_group`, or train under `abreast run`."
                )

    def _check_fits(self, saved: Mapping[str, Any]) -> None:
        config = self.config
        if "objects" in saved and saved["objects"].keys() != (stateful := config.stateful or {}).keys():
            raise CheckpointError(
                f"The checkpoint holds the objects {sorted(saved['objects'])}, but `stateful` names "
                f"{sorted(stateful)}. Resume with the same ones."
            )
        if config.seed is not None and config.seed != saved["seed"]:
            raise CheckpointError(
                f"The checkpoint's seed is {saved['seed']}, but seed={config.seed} was given. Leave `seed` out to "
                "resume, or start a new run."
            )
        weights = self._built_shapes.as_fitted(saved["weights"], saved.get("built shapes", {}))
        if not any(map(is_lazy, weights.values())):
            check_same_model(saved["weights"], weights)
        now = self.training_state()
        for kind in ("optimizers", "schedulers"):
            if saved[kind].keys() != now[kind].keys():
                theirs, ours = _listed(kind, saved[kind]), _listed(kind, now[kind])
                raise CheckpointError(f"The checkpoint has {theirs}, but this run has {ours}. {_REMEDY}")
        for name, scheduler in saved["schedulers"].items():
            if (theirs := scheduler["kind"]) != (ours := now["schedulers"][name]["kind"]):
                raise CheckpointError(f"The checkpoint's scheduler is {theirs}, but this run's is {ours}. {_REMEDY}")
        if saved["average"] and config.average is None:
            raise CheckpointError(f"The checkpoint has averaged weights, but this run has no `average`. {_REMEDY}")
        if saved["average"] and (options := saved.get("average options", {})) != self._average_options():
            theirs, ours = _as_call(options), _as_call(self._average_options())
            raise CheckpointError(f"The checkpoint's average is an {theirs}, but this run's is an {ours}. {_REMEDY}")
        for name, optimizer in saved["optimizers"].items():
            kind, groups = now["optimizers"][name]["kind"], now["optimizers"][name]["parameters"]
            if optimizer["kind"] != kind:
                difference = f"is {optimizer['kind']}, but this run's is {kind}"
            elif optimizer["parameters"][: len(groups)] != groups:
                difference = "holds other parameters than this run's, or holds them in other groups or another order"
            else:
                continue
            raise CheckpointError(f"The checkpoint's optimizer{f' {name!r}' if name else ''} {difference}. {_REMEDY}")


def _put(layer: nn.Module, name: str, write: Write, device: torch.device) -> None:
    """In place where it fits, since the user may hold the tensor. A new buffer goes to `device`."""
    old, value = (own_parameters if write.is_parameter else own_buffers)(layer).get(name), write.value
    if old is not None and is_lazy(old):
        old.materialize(value.shape, dtype=value.dtype)  # type: ignore[attr-defined]
    if old is not None and not old.is_meta and (old.shape, old.dtype) == (value.shape, value.dtype):
        overwrite(old, value)
        return
    device = device if old is None else old.device
    value = value.to(CPU if device.type == "meta" else device, copy=True)
    if old is not None and old.is_meta:
        swap_in(old, value)
    elif old is not None:
        old.data = value
    elif not write.is_parameter:
        vars(layer).pop(name, None)
        layer.register_buffer(name, value, write.persistent)


def _can_be_averaged(buffer: Tensor) -> bool:
    return buffer.layout is torch.strided and not (is_lazy(buffer) or buffer.is_nested or buffer.is_quantized)


def _as_call(options: Mapping[str, Any]) -> str:
    start = ", from_initial=True" if options.get("from_initial") else ""
    return f"EMA(buffers={options.get('buffers', False)!r}, model={options.get('model')!r}{start})"


def _listed(kind: str, named: Mapping[str, Any]) -> str:
    return f"no {kind[:-1]}" if not named else f"one {kind[:-1]}" if "" in named else f"the {kind} {list(named)}"
