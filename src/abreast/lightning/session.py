"""A module while it is attached: its steps, its calls of `self.log` and the like, and the replay of a batch."""

from __future__ import annotations

import inspect
import math
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from abreast import BatchLoss, Output, Run, World, position, world
from abreast.callbacks import Hyperparameters
from abreast.errors import SetupError
from abreast.lightning import attributes, stand_ins
from abreast.lightning.batches import Batches, Where
from abreast.lightning.checks import NO_SKIPPING, overrides, reads_argument
from abreast.lightning.logs import IN_TRAINING_BATCH, Entry, Logs, as_number
from abreast.lightning.optimizers import Schedulers
from abreast.lightning.outside import Outside
from abreast.lightning.recording import Effect, MetricValue, Record, Recorder, Schedule, Slices, replacing
from abreast.lightning.trees import leaves, map_leaves
from abreast.optim import SAM

TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
HISTOGRAM_BINS = 64
PLACEHOLDER = "placeholder of from_lightning"
"""An evaluation step logs this, since the Trainer would warn of one that reports nothing. It reaches no history."""


@dataclass
class Call:
    """What the ranks need to know of one call of `fit`, `validate`, `test` or `predict`."""

    stage: str = "fit"
    max_epochs: int = -1
    max_steps: int = -1
    batches: float = math.inf
    loaders: list[str] = field(default_factory=list)
    """The names of those that are evaluated."""
    evaluation_batches: list[float] = field(default_factory=list)
    predicted_loader: int | None = None
    trial_batches: int = 0
    validate_every: int | None = None
    validate_every_epochs: int = 1
    validation_at_stop: dict[str, Any] | None = None
    """The validation loaders by name, if the module's code names `should_stop`."""
    objects: dict[str, Any] = field(default_factory=dict)
    """The data module and the loaders, by their names in `self.trainer`."""
    hyperparameters: list[Hyperparameters] = field(default_factory=list)
    """Those that the module logged before the loggers were open."""
    schedulers: Schedulers | None = None
    run_dir: str | None = None
    clip: float | None = None
    precision: str = "32-true"
    may_probe: bool = True
    may_retry: bool = False
    """Whether a step runs again if memory runs out."""


class Session:
    def __init__(self, module: Any, call: Call, run: Run | None = None) -> None:
        """With no `run` it is in the calling process, or in a trial such as `verify`, and a step has no effects."""
        self.module, self.call, self.run = module, call, run
        self.stage = {"fit": "train", "validate": "validation"}.get(call.stage, call.stage)
        self.epoch = self.step = self.batch = 0
        self.batch_size = 1
        """That of the training batch whose hooks are running, once it is known."""
        self.stopping, self.logs = False, Logs()
        self.train_modes: list[torch.nn.Module] = []
        """The layers that a hook has put in train mode for this evaluation."""
        self.skips_evaluation = False
        self.load_training_data: Callable[[], None] | None = None
        self._hook: str | None = None
        self._recorder: Recorder | None = None
        self._where, self._data = Where("train", None, 0), None
        self._is_real = self._is_cut = self.has_cut = False
        self._stack = ExitStack()
        self.metrics: dict[str, Any] = {}
        self.helpers: dict[str, Any] = {}
        self._carried: set[str] = set()
        """The attributes in which a step has stored a tensor of a cut batch."""
        self._gives_outputs, self._gives_batch = (_reads(module, "on_train_batch_end", place) for place in (0, 1))
        self.starts_in_step = _reads(module, "on_train_batch_start", 0)
        """No rank has the whole batch before the step, so an `on_train_batch_start` that needs it gets each piece."""
        self._layers: dict[str, Any] = {}
        self._schedule = Schedule(module, call.schedulers)
        self._lazy = {name: layer for name, layer in module.named_modules() if _has_lazy(layer)}
        """To give these their shapes, the Trainer calls the step once more: in eval mode before the first training
        batch, and before an evaluation that comes earlier."""
        self.is_first_call = True
        if run is not None:
            self._may_probe = call.may_probe and run.world.device.type != "xla"
            self.batches = Batches(module, run.world, self._probe, self._tolerance(), self._schedule)
            self._outside = Outside(module, call.objects.get("datamodule"))

    @property
    def world(self) -> World:
        return world() if self.run is None else self.run.world

    def with_training_data(self) -> Call:
        """As in Lightning, `train_dataloader` is called early if an earlier hook needs the number of batches."""
        load, self.load_training_data = self.load_training_data, None
        if load:
            load()
        return self.call

    def _tolerance(self) -> float | None:
        """How far a probed value may be from what a rule makes of its parts."""
        dtypes = {parameter.dtype for parameter in self.module.parameters()}
        if not self._may_probe:
            return None
        on_cpu = self.world.device.type == "cpu"  # a GPU may convolve in TF32
        is_half = "16" in self.call.precision or dtypes & {torch.float16, torch.bfloat16}
        return 5e-2 if is_half else 1e-6 if dtypes == {torch.float64} else 1e-4 if on_cpu else 3e-3

    # Attaching

    def __enter__(self) -> Session:
        trainer = stand_ins.Trainer(self)
        served = {"log": self.log, "print": self.print, "all_gather": self.all_gather}
        served |= {"optimizers": self.optimizer, "clip_gradients": self.clip_gradients}
        for owner in attributes.lightning_modules(self.module).values():
            methods = {name: _Method(method) for name, method in served.items() if not overrides(owner, name)}
            self._stack.enter_context(replacing(owner, {"_trainer": trainer, **methods, **self.cast_dtype()}))
        if (datamodule := self.call.objects.get("datamodule")) is not None:
            self._stack.enter_context(replacing(datamodule, {"trainer": trainer}))
        library = sys.modules.get("torchmetrics.metric")
        if self.run and library and library.jit_distributed_available():  # as `find_metrics`, for those made in a hook
            self._stack.enter_context(replacing(library, {"jit_distributed_available": bool}))
        self.find_metrics()
        return self

    def __exit__(self, *error: object) -> None:
        self._stack.close()

    def cast_dtype(self) -> dict[str, torch.dtype]:
        """`self.dtype` follows only `module.to`, by which a precision does not cast."""
        dtype = {"64-true": torch.float64, "bf16-true": torch.bfloat16}.get(self.call.precision)
        return {"_dtype": dtype} if any(each.dtype == dtype for each in self.module.parameters()) and dtype else {}

    def find_metrics(self) -> None:
        """Every rank's metrics see all samples, so they must not add up the ranks' states themselves."""
        found = attributes.metrics_in(self.module)
        for path, metric in found.items():
            if self.metrics.get(path) is not metric and hasattr(metric, "distributed_available_fn"):
                self._stack.enter_context(replacing(metric, {"distributed_available_fn": bool}))
        self.metrics, self.helpers = found, attributes.helpers_in(self.module)
        self._layers = attributes.layers_in(self.module)

    # Hooks and steps

    def call_hook(self, name: str, *arguments: Any) -> Any:
        before, self._hook = self._hook, name
        try:
            return getattr(self.module, name)(*arguments)
        finally:
            self._hook = before

    def run_step(self, data: Any) -> Any:
        """What the Trainer calls for each piece."""
        at, stage = position(), self.call.stage
        is_extra = not (self.module.training or torch.is_grad_enabled()) if at.training else self.is_first_call
        builds, self.is_first_call = is_extra and bool(self._lazy), False
        if at.training:
            where = Where("train", None, at.batch)
            self.epoch, self.step, self.batch, self.batch_size = at.epoch, at.step, at.batch, at.batch_size
        else:
            loader = self.call.loaders.index(at.loader) if at.loader and len(self.call.loaders) > 1 else None
            loader = self.call.predicted_loader if stage == "predict" else loader
            where = Where(stage if stage in ("test", "predict") else "validation", loader, at.batch)
            if self.skips_evaluation:
                return Output(None, logs={PLACEHOLDER: 0.0})
            for layer in self.train_modes:
                layer.training = True
        if self.run is not None and self.batches.where != where:
            self.finish_batch()  # evaluation has no event after a batch, and all ranks get here at the next one's start
            self.batches.where = where
            if at.size != at.batch_size or self.world.size > 1:  # a batch's hook or an uncut step may have made one
                self.find_metrics()
        untouched = map_leaves(lambda leaf: leaf, data)  # the step may pop its labels
        self._is_real, self._is_cut = not (at.filler or builds), at.size != at.batch_size
        self.has_cut |= self._is_cut
        is_watched = self.run is not None and self._is_real and (self._is_cut or self.world.size > 1)
        outside: dict[str, bool] = {}
        # Where no probe can tell `x[:4]` from all rows, the slice is looked for in the first batch.
        slices = Slices(at.size, at.batch_size) if is_watched and not (self._may_probe or at.batch) else None
        try:
            with self._outside.watching(outside) if is_watched else nullcontext():
                result, record = self._run_piece(where, data, at.rows, slices)
        except RuntimeError as error:
            if not (self._carried and self._is_cut and "size" in str(error) and "memory" not in str(error)):
                raise
            raise SetupError(
                f"The step got a piece of the batch, while self.{min(self._carried)} has what it stored for the whole "
                "batch before. Keep state that is carried between batches in a buffer, and take the piece's rows from "
                f"abreast.position() (see docs/state.md). The error was: {error}"
            ) from error
        if is_watched and (made := attributes.metrics_in(self.module).keys() - self.metrics.keys()):
            self.find_metrics()
            self.world.warn(
                f"A step makes a metric in self.{min(made).split('.')[0]}. That happens for each piece of a batch, in "
                "the piece's process, so its values differ from Lightning's. Make it in __init__ or setup, and call a "
                "MetricTracker's `increment` at the epoch's start or in on_train_batch_end."
            )
        if self.run is not None and self._is_real:
            record.outside = outside
            self.batches.add(at.piece, record, untouched)
        if at.training:
            return _loss_of(result)
        if where.stage == "predict":
            if at.size > 1:
                _check_samples(result, at.size)
            return result
        if isinstance(result, (Output, BatchLoss)):
            return result
        return Output(None, logs={PLACEHOLDER: 0.0})

    def _probe(self, where: Where, data: Any, rows: list[int]) -> Record:
        self._is_real = False
        return self._run_piece(where, data, rows)[1]

    def _run_piece(self, where: Where, data: Any, rows: list[int], slices: Slices | None = None) -> tuple[Any, Record]:
        self._where, self._recorder = where, (recorder := Recorder(rows, self.metrics, self.helpers, self._is_cut))
        recorder.slices = slices
        is_alone = self.run is not None and self.world.size == 1 and self._is_real and not self._is_cut
        is_only_run = is_alone and not self.call.may_retry and not isinstance(self.optimizer(), SAM)
        schedule = nullcontext() if is_only_run else self._schedule.following(recorder)
        lazy = {name for name, layer in self._lazy.items() if _has_lazy(layer)}  # the sizes that they note must stay
        layers = {name: layer for name, layer in self._layers.items() if name not in lazy} if lazy else self._layers
        try:
            with schedule, recorder.recording(layers, is_only_run):
                self._data = data = self._transfer(data, where.loader or 0)
                result = self._train(recorder, data) if where.stage == "train" else self._evaluate(where, data)
        finally:
            self._recorder = self._data = None
            if self.run is None:
                self._schedule.take_back()
        if self.run is not None and not all(_has_lazy(self._lazy[name]) for name in lazy):
            self.world.warn(
                "The module's lazy layers draw their first weights from abreast's seed, so those are not the ones that "
                "they would get under Lightning. For the same weights in both, give the layers their sizes, or call "
                "the module on one batch before you pass it to either."
            )
        if isinstance(result, Output) and result.weight is not None:
            recorder.record.weight = float(result.weight)
        return result, recorder.record

    def _transfer(self, data: Any, loader: int) -> Any:
        for name in TRANSFER_HOOKS:
            arguments = (self.module.device, loader) if name == "transfer_batch_to_device" else (loader,)
            if overrides(datamodule := self.call.objects.get("datamodule"), name):
                data = getattr(datamodule, name)(data, *arguments)
            elif overrides(self.module, name):
                data = self.call_hook(name, data, *arguments)
        return data

    def _train(self, recorder: Recorder, data: Any) -> Any:
        if self.starts_in_step:
            self.start_training_batch(data)
        result = self._call_step("training_step", data, self._where)
        recorder.add_loss(loss := _loss_of(result))
        loss = loss.loss if isinstance(loss, Output) else loss
        if isinstance(loss, Tensor):
            self.call_hook("on_before_backward", loss)
        if self._gives_outputs:
            outputs = result if isinstance(result, Mapping) else {"loss": loss} if isinstance(loss, Tensor) else {}
            recorder.add("argument", "outputs of on_train_batch_end", dict(outputs))
        if self._gives_batch:
            recorder.add("argument", "batch of on_train_batch_end", data)
        return result

    def start_training_batch(self, data: Any) -> None:
        if self.call_hook("on_train_batch_start", data, self.batch) == -1:
            raise SetupError(f"on_train_batch_start returned -1. {NO_SKIPPING}")

    def _evaluate(self, where: Where, data: Any) -> Any:
        place = (where.batch,) if where.loader is None else (where.batch, where.loader)
        self.call_hook(f"on_{where.stage}_batch_start", data, *place)
        result = self._call_step(f"{where.stage}_step", data, where)
        self.call_hook(f"on_{where.stage}_batch_end", result, data, *place)
        return result

    def _call_step(self, name: str, data: Any, where: Where) -> Any:
        parameters = inspect.signature(getattr(self.module, name)).parameters
        takes_index = len(parameters) > 1 or any(each.kind is each.VAR_POSITIONAL for each in parameters.values())
        loader = () if where.loader is None else (where.loader,)
        return self.call_hook(name, data, *[where.batch][:takes_index], *loader)

    def finish_batch(self, runs: slice = slice(-1, None)) -> dict[str, Any]:
        """Makes the effects of the batch whose pieces have run. Returns the arguments for `on_train_batch_end`."""
        arguments = {}
        for effects in self.batches.finish(runs):
            results: dict[Effect, Any] = {}

            def filled_in(leaf: Any, results: dict[Effect, Any] = results) -> Any:
                if not isinstance(leaf, MetricValue):
                    return leaf
                return results[leaf.effect] if leaf.key is None else results[leaf.effect][leaf.key]

            for effect, values in effects.items():
                values = map_leaves(filled_in, values) if results else values
                if effect.kind == "metric":
                    results[effect] = self._call_metric(effect.target[0], effect.target[1], values)
                    continue
                for value in values:
                    if effect.kind == "log":
                        self._add_log(effect.target, value.get("value"), value.get("size", 1), value.get("metric"))
                    elif effect.kind == "helper":
                        helper, method = effect.target
                        getattr(self.helpers[helper], method)(*value["args"].values(), **value["kwargs"])
                    elif effect.kind == "logger":
                        self.to_loggers(effect.target[0], effect.target[1], value)
                    elif effect.kind == "argument":
                        arguments[effect.target.split()[0]] = value
                    else:
                        self._apply(attributes.Change(effect.kind, effect.target, value))
        return arguments

    def _apply(self, change: attributes.Change) -> None:
        attributes.apply(self._layers | self.helpers, change)
        if change.kind == "set" and self._is_cut and any(getattr(leaf, "ndim", 0) for leaf in leaves(change.value)):
            self._carried.add(change.path[1])

    @torch.no_grad()
    def _call_metric(self, path: str, method: str, calls: list[dict[str, Any]]) -> Any:
        """There are several `calls` if the pieces' inputs cannot be concatenated."""
        results = [getattr(self.metrics[path], method)(*call["args"].values(), **call["kwargs"]) for call in calls]
        if len(calls) > 1 and method == "forward":
            self.world.warn(
                f"The pieces of a batch give self.{path} inputs of different shapes, so its value for a batch is that "
                "of the last piece. Its value for the epoch is exact. Flatten its inputs, or call its `update`."
            )
        return results[-1]

    # What the module calls

    def log(
        self,
        name: str,
        value: Any,
        prog_bar: bool = False,
        logger: bool | None = None,
        on_step: bool | None = None,
        on_epoch: bool | None = None,
        reduce_fx: Any = "mean",
        enable_graph: bool = False,
        sync_dist: bool = False,
        sync_dist_group: Any = None,
        add_dataloader_idx: bool = True,
        batch_size: int | None = None,
        metric_attribute: str | None = None,
        rank_zero_only: bool = False,
    ) -> None:
        entry = Entry.of(self._hook, self._where.loader if self._recorder else None, name, locals())
        if isinstance(value, torch.nn.Module):
            path = next((path for path, metric in self.metrics.items() if metric is value), None)
            if path is None or not hasattr(value, "update_called"):
                raise SetupError(
                    f"self.log({name!r}) got a {type(value).__name__}. Log a number, or a torchmetrics metric that is "
                    "an attribute of the module. A MetricCollection goes to self.log_dict."
                )
            logged: dict[str, Any] = {"metric": path}
        else:
            size = batch_size if batch_size is not None else self._samples()
            logged = {"value": value, "size": size.item() if isinstance(size, Tensor) else size}
            logged["size of"] = "batch" if batch_size is None else "its own"
            if not (self._recorder and self._recorder.is_from_metric(value)):
                logged["value"] = as_number(name, value)
        if self._recorder:
            self._recorder.add("log", entry, logged)
        else:
            self._add_log(entry, logged.get("value"), logged.get("size", 1), logged.get("metric"))

    def _samples(self) -> int:
        """As in Lightning, the length of the batch's first tensor."""
        if self._recorder is None:
            return self.batch_size if self._hook in IN_TRAINING_BATCH else 1
        first = next((leaf for leaf in leaves(self._data) if isinstance(leaf, Tensor)), None)
        return len(self._recorder.record.rows) if first is None else len(first) if first.ndim else 1

    def _add_log(self, entry: Entry, value: Any, size: float, metric: str | None) -> None:
        if not (entry.on_epoch or entry.in_training):
            self.world.warn(f"Only an evaluation's totals are kept, so self.log({entry.name!r}) needs on_epoch=True.")
        if metric is None:
            self.logs.add(entry, as_number(entry.name, value), size)
        else:
            self.logs.add_metric(entry, metric, self.metrics[metric])

    def to_loggers(self, kind: str, name: str, value: Any) -> None:
        if self._recorder:
            if kind == "scalars" or 0 in self._recorder.record.rows:
                self._recorder.add("logger", (kind, name), value)
        elif self.run is None or self.stage == "sanity":
            return
        elif self.call.stage != "fit":
            self.world.warn(f"self.logger drops {name!r}, since the loggers are open only during `fit`.")
        elif kind == "histogram":
            self.run.emit(kind, name=name, **_histogram(value))
        elif kind == "scalars":
            self.run.emit("logged", values={name: value})
        else:
            getattr(self.run, f"log_{kind}")(name, value)

    def log_hyperparameters(self, values: Hyperparameters) -> None:
        if self.call.stage != "fit":
            self.world.warn("self.logger drops hyperparameters, since the loggers are open only during `fit`.")
        elif self.run is None:
            self.call.hyperparameters.append(values)
        elif self._recorder is None or self._is_real:
            values.on_fit_start(self.run)

    def print(self, *values: Any, **options: Any) -> None:
        if (self._is_real and 0 in self._recorder.record.rows) if self._recorder else self.rank == 0:
            print(*values, **options)

    def all_gather(self, data: Any, group: Any = None, sync_grads: bool = False) -> Any:
        if self._recorder and self._is_cut:
            raise SetupError(
                f"{self._hook} gathers or reduces over the processes, but its batch is cut into pieces. Return an "
                "abreast.BatchLoss for a loss of the whole batch, or move the call to the hook at the epoch's end."
            )
        return map_leaves(lambda x: torch.tensor(x, device=self.module.device) if type(x) in (int, float) else x, data)

    def optimizer(self, use_pl_optimizer: bool = True) -> Any:
        return self.call.schedulers.optimizer if self.call.schedulers else []

    def clip_gradients(
        self, optimizer: Any, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        algorithm = (gradient_clip_algorithm or "norm").lower()
        if algorithm not in ("norm", "value"):
            raise SetupError(f'gradient_clip_algorithm is "norm" or "value", not {gradient_clip_algorithm!r}.')
        if gradient_clip_val:
            getattr(torch.nn.utils, f"clip_grad_{algorithm}_")(parameters, gradient_clip_val)

    def stop(self) -> None:
        if self.run is not None and (self._recorder is None or self._is_real) and self.stage != "sanity":
            self.stopping = True
            self.run.stop("The module set trainer.should_stop.")

    @property
    def in_hook_on_all_ranks(self) -> bool:
        return self.run is not None and self._recorder is None

    @property
    def rank(self) -> int:
        """It is 0 in every step, or else `if self.global_rank == 0: self.log(...)` would see a part of the batch."""
        return 0 if self._recorder else self.world.rank


class _Method:
    """One of the session's methods on the module. A copy of the module, as for an average, may share it."""

    def __init__(self, method: Any) -> None:
        self._method = method

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._method(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> _Method:
        return self


def _reads(module: Any, hook: str, place: int) -> bool:
    return overrides(module, hook) and reads_argument(getattr(module, hook), place)


def _has_lazy(layer: torch.nn.Module) -> bool:
    return any(map(is_lazy, (*layer.parameters(recurse=False), *layer.buffers(recurse=False))))


def _histogram(values: Tensor) -> dict[str, Any]:
    finite = values[values.isfinite()].cpu().double()
    counts, edges = torch.histogram(finite, HISTOGRAM_BINS)
    return {"edges": edges.tolist(), "counts": counts.long().tolist(), "non_finite": values.numel() - len(finite)}


def _check_samples(result: Any, size: int, where: str = "its result") -> None:
    """Refuses a prediction that belongs to the batch as a whole."""
    if isinstance(result, Mapping) or (isinstance(result, tuple) and len(result) != size):
        for key, value in result.items() if isinstance(result, Mapping) else enumerate(result):
            _check_samples(value, size, f"{where}[{key!r}]")
    elif isinstance(result, (int, float, str)) or getattr(result, "ndim", None) == 0:
        raise SetupError(
            f"predict_step gives one value for the batch in {where}. Lightning returns a list of batches, but abreast "
            'concatenates the samples. Give each sample a value, as in [batch_idx] * len(x) or with reduction="none". '
            "Or append the value to a list on the module, which gets one entry for each batch."
        )


def _loss_of(result: Any) -> Any:
    if isinstance(result, Mapping):
        if "loss" not in result:
            raise SetupError(f'training_step returned a dict with the keys {list(result)}. Add the key "loss".')
        return result["loss"]
    return result
