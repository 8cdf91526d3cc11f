"""What the module finds in `self.trainer` and `self.logger`. It sees a run on one device."""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any, ClassVar

import torch

from abreast.callbacks import Hyperparameters
from abreast.errors import SetupError
from abreast.lightning.checks import overrides
from abreast.lightning.logs import as_number

STAGES = {"train": "train", "sanity": "sanity_check", "validation": "validate", "test": "test", "predict": "predict"}


class NotServed(SetupError, AttributeError):
    """It is an AttributeError too, so that `hasattr` works."""


class _StandIn:
    _NAME: ClassVar[str]
    _REMEDIES: ClassVar[dict[str, str]] = {}
    _session: Any
    READ_ONLY = (
        "Only self.trainer.should_stop can be set. Change an optimizer through its param_groups, log with self.log, "
        "and keep other values on the module."
    )

    def __init__(self, session: Any) -> None:
        """`session` is the `Session` that has attached the module."""
        vars(self)["_session"] = session

    @classmethod
    def spelled(cls, name: str) -> str:
        return f"{cls._NAME}.{name}"

    @classmethod
    def can_set(cls, name: str) -> bool:
        return getattr(getattr(cls, name, None), "fset", None) is not None

    @classmethod
    def serves(cls, name: str) -> bool:
        return hasattr(cls, name)

    @classmethod
    def remedy(cls, name: str) -> str:
        served = sorted(each for each in vars(cls) if not each.startswith("_"))
        return cls._REMEDIES.get(name, f"Of {cls._NAME} there are: {', '.join(served)}") + "."

    def __getattr__(self, name: str) -> Any:
        raise NotServed(f"from_lightning does not serve {self.spelled(name)}. {self.remedy(name)}")

    def __setattr__(self, name: str, value: Any) -> None:
        if not self.can_set(name):
            raise NotServed(f"from_lightning does not serve an assignment to {self.spelled(name)}. {self.READ_ONLY}")
        super().__setattr__(name, value)

    def __deepcopy__(self, memo: dict[int, Any]) -> _StandIn:
        return self


def _from_call(name: str) -> Any:
    return property(lambda self: getattr(self._session.call, name))


def _in_stage(*stages: str) -> Any:
    return property(lambda self: self._session.stage in stages)


def _given(name: str) -> Any:
    def get(self: Trainer) -> Any:
        if name not in self._session.call.objects:
            raise SetupError(
                f"Workers get self.trainer.{name} only if a method of the module names it. Read it in one."
            )
        return (self._session.with_training_data() if name == "train_dataloader" else self._session.call).objects[name]

    return property(get)


class Strategy(_StandIn):
    """Every rank has the whole batch's values, so there is nothing to reduce."""

    _NAME = "self.trainer.strategy"
    world_size = 1
    root_device = property(lambda self: self._session.module.device)
    is_global_zero = property(lambda self: self._session.rank == 0)

    def barrier(self, name: str | None = None) -> None:
        if self._session.in_hook_on_all_ranks:
            self._session.world.barrier()

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        return self._session.world.broadcast_object(obj, src) if self._session.in_hook_on_all_ranks else obj

    def reduce(self, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        return self._session.all_gather(tensor)


class Experiment(_StandIn):
    """The methods of TensorBoard's writer that all of abreast's loggers can follow. The step is always the run's."""

    _NAME = "self.logger.experiment"

    def add_scalar(self, tag: str, scalar_value: Any, global_step: int | None = None) -> None:
        self._session.to_loggers("scalars", tag, as_number(tag, scalar_value))

    def add_scalars(self, main_tag: str, tag_scalar_dict: Mapping[str, Any], global_step: int | None = None) -> None:
        for tag, value in tag_scalar_dict.items():
            self.add_scalar(f"{main_tag}/{tag}", value)

    def add_image(self, tag: str, img_tensor: Any, global_step: int | None = None, dataformats: str = "CHW") -> None:
        self._session.to_loggers("image", tag, img_tensor)

    add_images = add_image

    def add_figure(self, tag: str, figure: Any, global_step: int | None = None) -> None:
        self._session.to_loggers("image", tag, figure)

    def add_histogram(self, tag: str, values: Any, global_step: int | None = None, bins: Any = None) -> None:
        self._session.to_loggers("histogram", tag, torch.as_tensor(values).detach())

    def add_text(self, tag: str, text_string: str, global_step: int | None = None) -> None:
        self._session.to_loggers("text", tag, text_string)


class Logger(_StandIn):
    _NAME = "self.logger"
    name, version = "lightning_logs", 0  # those of Lightning's default logger in a new folder
    log_dir = save_dir = _from_call("run_dir")
    experiment = property(lambda self: Experiment(self._session))

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        for name, value in metrics.items():
            self.experiment.add_scalar(name, value)

    def log_hyperparams(self, params: Any, metrics: Mapping[str, Any] | None = None, step: int | None = None) -> None:
        self._session.log_hyperparameters(Hyperparameters(params))
        self.log_metrics(metrics or {})

    def log_image(self, key: str, images: list[Any], step: int | None = None) -> None:
        for index, image in enumerate(images):
            self.experiment.add_image(f"{key}/{index}" if len(images) > 1 else key, image)


class Trainer(_StandIn):
    _NAME = "self.trainer"
    _REMEDIES: ClassVar = {
        "save_checkpoint": "Pass a run_dir, and call run.save() in an abreast callback",
        "checkpoint_callback": "Pass abreast.callbacks.Checkpoint, and read the checkpoints in the run_dir",
        "callbacks": "Lightning's callbacks do not run. Pass abreast's as `callbacks=`",
        "fit_loop": "Use current_epoch, global_step, num_training_batches or is_last_batch",
    }

    world_size = num_devices = num_nodes = accumulate_grad_batches = 1
    limit_train_batches = limit_val_batches = limit_test_batches = 1.0
    log_every_n_steps, fast_dev_run, overfit_batches = 50, False, 0.0
    max_epochs, max_steps = _from_call("max_epochs"), _from_call("max_steps")
    num_training_batches = property(lambda self: self._session.with_training_data().batches)
    num_sanity_val_steps = _from_call("trial_batches")
    num_val_batches = num_test_batches = num_predict_batches = _from_call("evaluation_batches")
    check_val_every_n_epoch, gradient_clip_val = _from_call("validate_every_epochs"), _from_call("clip")
    precision = _from_call("precision")
    log_dir = default_root_dir = _from_call("run_dir")
    training, validating, sanity_checking = _in_stage("train"), _in_stage("validation"), _in_stage("sanity")
    testing, predicting, evaluating = _in_stage("test"), _in_stage("predict"), _in_stage("validation", "test")
    datamodule, train_dataloader = _given("datamodule"), _given("train_dataloader")
    val_dataloaders, test_dataloaders = _given("val_dataloaders"), _given("test_dataloaders")
    predict_dataloaders = _given("predict_dataloaders")

    current_epoch = property(lambda self: self._session.epoch)
    global_step = property(lambda self: self._session.step)
    is_last_batch = property(lambda self: self._session.batch + 1 == self._session.call.batches)
    global_rank = property(lambda self: self._session.rank)
    is_global_zero = property(lambda self: self._session.rank == 0)
    local_rank = property(lambda self: self._session.world.local_rank if self._session.rank else 0)
    lightning_module = model = property(lambda self: self._session.module)
    strategy = property(lambda self: Strategy(self._session))
    logger = property(lambda self: Logger(self._session))
    loggers = property(lambda self: [self.logger])
    optimizers = property(lambda self: [each.optimizer] if (each := self._session.call.schedulers) else [])
    lr_scheduler_configs = property(lambda self: each.configs if (each := self._session.call.schedulers) else [])

    @property
    def callback_metrics(self) -> dict[str, torch.Tensor]:
        return {name: torch.tensor(value, dtype=torch.float64) for name, value in self._session.logs.latest.items()}

    logged_metrics = callback_metrics

    @property
    def state(self) -> SimpleNamespace:
        return SimpleNamespace(fn=self._session.call.stage, stage=STAGES.get(self._session.stage))

    @property
    def estimated_stepping_batches(self) -> float:
        call = self._session.with_training_data()
        if call.batches == math.inf or call.max_epochs == -1:
            if call.max_steps == -1:
                raise SetupError("estimated_stepping_batches is not known for this data or total. Pass fit(steps=...).")
            return call.max_steps
        return min(call.batches * call.max_epochs, math.inf if call.max_steps == -1 else call.max_steps)

    @property
    def should_stop(self) -> bool:
        return self._session.stopping

    @should_stop.setter
    def should_stop(self, value: bool) -> None:
        if value:
            self._session.stop()

    def print(self, *args: Any, **kwargs: Any) -> None:
        self._session.print(*args, **kwargs)


class Finished(Trainer):
    """Stays on the module after a call, as Lightning's Trainer does, so that `current_epoch` is the run's.

    Lightning leaves it out of a pickle or a copy. `to_onnx`, `to_torchscript` and `ModelSummary` read the rest.
    """

    logger = progress_bar_callback = _results = None  # type: ignore[assignment]
    loggers = property(lambda self: [])
    barebones = False
    profiler = SimpleNamespace(profile=nullcontext)
    precision_plugin = SimpleNamespace(forward_context=nullcontext)

    @property
    def _data_connector(self) -> SimpleNamespace:
        def holder_of(hook: str) -> Any:
            return self.datamodule if overrides(self.datamodule, hook) else self.lightning_module

        return SimpleNamespace(_datahook_selector=SimpleNamespace(get_instance=holder_of))


STAND_INS = {"trainer": Trainer, "strategy": Strategy, "logger": Logger, "experiment": Experiment}
