"""`from_lightning`, and its Trainer as the calling process sees it."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from abreast import History, RangeTest, Trainer, Verdict, world
from abreast.callbacks import Checkpoint, Hyperparameters, Logger
from abreast.errors import SetupError
from abreast.lightning import attributes, checks, loaders, options
from abreast.lightning.checks import is_lightning, overrides
from abreast.lightning.hooks import BeforeUpdate, LightningHooks, MissingLoss
from abreast.lightning.optimizers import configure
from abreast.lightning.session import PLACEHOLDER, TRANSFER_HOOKS, Call, Session
from abreast.lightning.stand_ins import STAND_INS, Finished
from abreast.strategies import FSDP

SANITY_BATCHES = 2
LOADERS = ("train_dataloader", "val_dataloaders", "test_dataloaders", "predict_dataloaders")


def from_lightning(module: Any, **options: Any) -> LightningTrainer:
    """Makes a Trainer that runs an unchanged LightningModule, with the result of Lightning on one device.

    A hook or an attribute of `self.trainer` that is not served raises `SetupError`, which names it.

    Args:
        module: A LightningModule of `lightning.pytorch` or `pytorch_lightning`. It holds the result afterwards.
        **options: The keyword options of `Trainer`, such as `devices`, `precision`, `clip`, `callbacks` and `run_dir`.

    Returns:
        A `Trainer` whose `fit`, `evaluate` and `predict` also take a LightningDataModule, or no data at all if the
        module has its own loaders. It has Lightning's `validate` and `test` too.

    Example:
        trainer = abreast.from_lightning(module, devices=4, run_dir="runs/first")
        history = trainer.fit(datamodule, epochs=10, resume=True)
        [scores] = trainer.test(datamodule)
    """
    return LightningTrainer(module, options)


class _Step:
    """An object and no bound method, so that a thread's copy of it finds that thread's copy of the hooks."""

    def __init__(self, hooks: LightningHooks) -> None:
        self.hooks = hooks

    def __call__(self, model: Any, batch: Any) -> Any:
        return self.hooks.run_step(model, batch)


class LightningTrainer(Trainer):
    """A Trainer for a LightningModule. `from_lightning` makes it.

    As in Lightning, each method may be given the module as its first argument.
    """

    def __init__(self, module: Any, given: Mapping[str, Any]) -> None:
        if is_lightning(getattr(module, "_orig_mod", None), "LightningModule"):
            raise TypeError("from_lightning got a compiled module. Pass the module itself, and compile=True.")
        if not is_lightning(module, "LightningModule"):
            kind = f"the class {module.__name__}" if isinstance(module, type) else f"a {type(module).__name__}"
            raise TypeError(f"from_lightning takes a LightningModule, not {kind}. For any other, use abreast.Trainer.")
        options.check_names(given, Trainer.__init__)
        self._options = {**given, "callbacks": list(given.get("callbacks", ()))}
        options.check_values(self._options)
        checks.check(module, STAND_INS)
        if overrides(module, "configure_callbacks") and module.configure_callbacks():
            raise SetupError(
                f"from_lightning does not serve {type(module).__name__}.configure_callbacks, whose callbacks need "
                "Lightning's Trainer. Pass abreast's as `callbacks=`."
            )
        if overrides(module, "configure_gradient_clipping") and given.get("clip") is not None:
            raise SetupError("The module clips in configure_gradient_clipping. Give the limit there, and no `clip`.")
        self._module, self._hooks, self._datamodule = module, LightningHooks(), None
        strategy, clip, run_dir = given.get("strategy", "auto"), given.get("clip"), given.get("run_dir")
        self._call = Call(
            run_dir=None if run_dir is None else str(run_dir),
            clip=clip if isinstance(clip, (int, float)) else None,
            precision=options.precision_name(given.get("precision", "fp32")),
            # A probe runs on some ranks only, which sharded weights do not allow.
            may_probe=not (isinstance(strategy, FSDP) or strategy == "fsdp"),
            may_retry=given.get("micro_batch_size") == "auto",
        )
        self._has_trained = False
        self._build(None)

    def _build(self, call: Call | None) -> None:
        """The layers and the optimizer exist only after `setup`, so the Trainer is made anew until it has trained."""
        given, module, schedulers = dict(self._options), self._module, call and call.schedulers
        callbacks: list[Any] = [self._hooks]
        if call and BeforeUpdate.is_needed(module, call):
            callbacks.append(BeforeUpdate(self._hooks))
        checkpoints = [each for each in given["callbacks"] if isinstance(each, Checkpoint)]
        follows_loss = given.get("run_dir") is not None and all(each.follows_loss for each in checkpoints[-1:])
        is_logged = given.get("run_dir") is not None or any(isinstance(each, Logger) for each in given["callbacks"])
        if schedulers and is_logged and not any(isinstance(each, Hyperparameters) for each in given["callbacks"]):
            logged = [
                each for each in (self._datamodule, module) if each is not None and vars(each)["_log_hyperparams"]
            ]
            if hparams := {name: value for each in logged for name, value in each.hparams.items()}:
                callbacks.append(Hyperparameters(hparams))
        given["callbacks"] = [*callbacks, *given["callbacks"], *([MissingLoss()] if follows_loss else [])]
        if schedulers:
            given |= {"optimizer": schedulers.optimizer, "scheduler": schedulers if schedulers.configs else None}
        else:
            given.pop("clip", None)
        super().__init__(module, step=_Step(self._hooks), **given)

    @property
    def scheduler(self) -> Any:
        """The scheduler of `configure_optimizers`, a list if there are several, or None."""
        found = [config.scheduler for config in self._call.schedulers.configs] if self._call.schedulers else []
        return found if len(found) > 1 else next(iter(found), None)

    @property
    def current_epoch(self) -> int:
        """How many epochs have run. As in Lightning, one that was cut short counts."""
        return self._hooks.epoch

    @property
    def global_step(self) -> int:
        """How many batches have been trained on."""
        return self._hooks.step

    @property
    def callback_metrics(self) -> dict[str, float]:
        """The last value of each name that the module has logged."""
        return dict(self._hooks.saved["logs"]["latest"])

    def fit(self, *data: Any, **given: Any) -> History:  # type: ignore[override]
        """Trains as `Trainer.fit` does, with `training_step` and `validation_step`.

        Args:
            *data: A LightningDataModule, or the training and validation loaders. Several training loaders are given
                as a list or a dict, and so are several for validation. By default, the module's own are used.
            **given: The options of `Trainer.fit`, where `trial_batches` is 2 by default, as Lightning's sanity check
                is. The data may also be named `datamodule`, `train_dataloaders` and `val_dataloaders`.

        Returns:
            The `History`, with a column for each name that the module has logged.
        """
        with self._training(data, given) as (train, val):
            return super().fit(train, val or None, **given)

    def validate(self, *data: Any, **given: Any) -> list[dict[str, float]]:
        """Runs `validation_step` and its hooks.

        Args:
            *data: A LightningDataModule, a loader, or a list or dict of loaders. By default, the data module of the
                call before is used, or else the module's own loaders.
            **given: `verbose=True` prints the result. The data may also be named `datamodule` or `dataloaders`.

        Returns:
            For each loader, the logged values by name.
        """
        return self._evaluate("validate", "val", data, given)

    def test(self, *data: Any, **given: Any) -> list[dict[str, float]]:
        """Runs `test_step` and its hooks.

        Args:
            *data, **given: As for `validate`.

        Returns:
            For each loader, the logged values by name.
        """
        return self._evaluate("test", "test", data, given)

    def evaluate(self, *data: Any, **given: Any) -> dict[str, float]:  # type: ignore[override]
        """Runs `validation_step` and its hooks.

        Args:
            *data, **given: As for `validate`.

        Returns:
            The logged values of all loaders by name.
        """
        return {name: value for values in self.validate(*data, **given) for name, value in values.items()}

    def predict(self, *data: Any, **given: Any) -> Any:  # type: ignore[override]
        """Runs `predict_step` and its hooks.

        Args:
            *data: As for `validate`. A function of (model, batch) may follow, to run in place of `predict_step`.
            **given: The options of `Trainer.predict`. The data may also be named `datamodule` or `dataloaders`.

        Returns:
            The results, concatenated in the data's order, on the CPU. For several loaders, a list of those.
        """
        if len(data) > 1 and callable(data[-1]):
            *data, given["fn"] = data  # type: ignore[assignment]
        datamodule, [chosen] = self._sort(data, given, [("data", "dataloaders")])
        options.check_names(given, Trainer.predict)
        given["fn"], results = given.get("fn") or _Step(self._hooks), []
        with self._stage("predict", datamodule) as (call, attached):
            with attached():
                named = self._loaders(call, "predict", chosen)
            for index, loader in enumerate(named.values()):
                with self._running(replace(call, predicted_loader=index if len(named) > 1 else None)):
                    results.append(super().predict(loader, **given))
        return results if len(results) > 1 else results[0]

    def verify(self, *data: Any, **given: Any) -> Verdict:  # type: ignore[override]
        """Checks `training_step` as `Trainer.verify` does. The hooks and the schedulers do not run.

        Args:
            *data: The training data, as for `fit`.
            **given: The options of `Trainer.verify`.

        Returns:
            A `Verdict`.
        """
        return self._try(super().verify, data, given, steps=3)

    def find_lr(self, *data: Any, **given: Any) -> RangeTest:  # type: ignore[override]
        """Tries rising learning rates on copies, as `Trainer.find_lr` does. The hooks and the schedulers do not run.

        Args:
            *data: The training data, as for `fit`.
            **given: The options of `Trainer.find_lr`.

        Returns:
            A `RangeTest`.
        """
        return self._try(super().find_lr, data, given, steps=100)

    def _try(self, method: Callable[..., Any], data: Any, given: dict[str, Any], steps: int) -> Any:
        totals = {"steps": given.get("steps", steps)}
        totals |= {name: given.pop(name) for name in ("datamodule", "train_dataloaders") if name in given}
        with self._training(data or [given.pop("data", None)], totals, trial=True) as (train, _):
            return method(train, **given)

    def _evaluate(self, stage: str, prefix: str, data: Any, given: dict[str, Any]) -> list[dict[str, float]]:
        datamodule, [chosen] = self._sort(data, given, [("data", "dataloaders")])
        verbose = given.pop("verbose", False)
        options.check_names(given, Trainer.evaluate)
        self._require("test_step" if stage == "test" else "validation_step", stage)
        with self._stage(stage, datamodule) as (call, attached):
            with attached():
                named = self._loaders(call, prefix, chosen)
            with self._running(call):
                ours = super().evaluate(named)
        results = [dict(values) for values in self._hooks.results]
        for name, values in zip(named, results, strict=True):
            if ours.pop(f"{name}_{PLACEHOLDER}", None) is None:  # the step returns an Output
                values |= {key: ours[key] for key in ours if key.startswith(f"{name}_") and key not in values}
        if verbose and world().is_main:
            for values in results:
                for key, value in values.items():
                    print(f"{key}: {value:.6g}")
        return results

    @contextmanager
    def _training(self, data: Any, given: dict[str, Any], trial: bool = False) -> Iterator[tuple[Any, dict[str, Any]]]:
        """Yields the training and validation data, and takes their names out of `given`."""
        datamodule, (train, val) = self._sort(data, given, [("train", "train_dataloaders"), ("val", "val_dataloaders")])
        options.check_names(given, Trainer.fit)
        self._require("training_step", "fit")
        self._require("configure_optimizers", "fit")
        totals = [given.get(name) for name in ("epochs", "steps", "tokens")]
        limits = {"max_epochs": totals[0] or (-1 if any(totals) else 1), "max_steps": totals[1] or -1}
        if isinstance(every := given.get("validate_every"), float):
            raise TypeError(f"`validate_every` is a whole number N, not {every!r}. {options.COUNTS_STEPS}.")
        if val is not None:
            self._require("validation_step", "fit with validation data")
        made: list[Any] = []

        def load(call: Call) -> None:
            if not made:
                call.objects["train_dataloader"] = loader = self._loader("train", train)
                made.append(loaders.for_training(loader))
                call.batches = loaders.length(made[0])

        with self._stage("fit", datamodule, load, **limits) as (call, attached):
            has_loader = any(overrides(each, "val_dataloader") for each in (self._datamodule, self._module))
            validates = val is not None or (has_loader and overrides(self._module, "validation_step"))
            call.trial_batches = given.get("trial_batches", SANITY_BATCHES if validates else 0)
            call.validate_every, call.validate_every_epochs = every, given.get("validate_every_epochs", 1)
            with attached() as session:
                if not self._has_trained:
                    call.schedulers = configure(self._module)
                if not call.trial_batches:  # else Lightning's sanity check asks for its loaders first
                    session.with_training_data()
                named = self._loaders(call, "val", val) if validates else {}
                session.with_training_data()
            call.trial_batches = given.setdefault("trial_batches", call.trial_batches if named else 0)
            call.validation_at_stop = named if "should_stop" in checks.names_in(self._module) else None
            if not self._has_trained:
                self._build(call)
            self._call.schedulers = call.schedulers
            try:
                with self._running(call):
                    yield made[0], named
            finally:
                self._has_trained |= not trial and self._hooks.step > 0

    @contextmanager
    def _keeping_trained_layers(self) -> Iterator[None]:
        module = self._module
        layers, trained = dict(module.named_children()), list(module.parameters()) if self._has_trained else []
        yield
        if not set(map(id, trained)) <= set(map(id, module.parameters())):
            for name, layer in layers.items():
                setattr(module, name, layer)
            raise SetupError(
                "The module's `setup` or `configure_model` has made its trained layers anew. Make them only if they "
                "do not exist yet, or call from_lightning again for a new run."
            )

    def _require(self, hook: str, use: str) -> None:
        if not overrides(self._module, hook):
            raise SetupError(f"{type(self._module).__name__} has no {hook}, which {use} needs. Define it.")

    def _sort(self, data: Any, given: dict[str, Any], names: list[tuple[str, str]]) -> tuple[Any, list[Any]]:
        """The data module, and the loaders that have these names or places."""
        data, module = list(data), given.pop("model", None)
        if data and is_lightning(data[0], "LightningModule"):
            module = data.pop(0)
        if module is not None and module is not self._module:
            raise SetupError("This Trainer belongs to another module. Call from_lightning on this one.")
        if len(data) > len(names):
            raise TypeError(f"There are {len(data)} positional arguments, but the options are given by name.")
        found = []
        for place, aliases in enumerate(names):
            values = [*data[place : place + 1], *(given.pop(alias) for alias in aliases if alias in given)]
            if len(values := [value for value in values if value is not None]) > 1:
                raise TypeError(f"`{aliases[1]}` is given twice.")
            found.append(values[0] if values else None)
        datamodule = given.pop("datamodule", None)
        if datamodule is None and is_lightning(found[0], "LightningDataModule"):
            datamodule, found[0] = found[0], None
        if datamodule is not None and not is_lightning(datamodule, "LightningDataModule"):
            raise TypeError(f"`datamodule` must be a LightningDataModule, not a {type(datamodule).__name__}.")
        if datamodule is not None and any(each is not None for each in found):
            raise SetupError("There is both a LightningDataModule and a loader. Pass one or the other.")
        return datamodule if datamodule is not None or found[0] is not None else self._datamodule, found

    def _loader(self, prefix: str, chosen: Any) -> Any:
        hook = f"{prefix}_dataloader"
        if chosen is not None:
            return chosen
        for owner in (self._datamodule, self._module):
            if overrides(owner, hook):
                return getattr(owner, hook)()
        raise SetupError(f"There is no data. Pass a loader or a LightningDataModule, or define {hook}.")

    def _loaders(self, call: Call, prefix: str, chosen: Any) -> dict[str, Any]:
        call.objects[f"{prefix}_dataloaders"] = given = self._loader(prefix, chosen)
        named = loaders.for_evaluation(given, prefix) if given is not None and given != [] else {}
        call.loaders, call.evaluation_batches = list(named), list(map(loaders.length, named.values()))
        step = getattr(self._module, f"{'validation' if prefix == 'val' else prefix}_step")
        try:
            inspect.signature(step).bind(*range(3)) if len(named) > 1 else None
        except TypeError:
            raise SetupError(
                f"There are {len(named)} loaders, so {step.__name__} needs (batch, batch_idx, dataloader_idx)."
            ) from None
        return named

    @contextmanager
    def _stage(
        self, stage: str, datamodule: Any, load: Callable[[Call], None] | None = None, **limits: Any
    ) -> Iterator[tuple[Call, Callable[[], Session]]]:
        """Runs the hooks that set up and tear down, once, in this process. `load` makes the training data."""
        if datamodule is not None:
            checks.check(datamodule, STAND_INS)
            if self._call.run_dir and overrides(datamodule, "state_dict") and datamodule.state_dict():
                raise SetupError(
                    f"from_lightning does not serve {type(datamodule).__name__}.state_dict, since the loaders are made "
                    "before a resume. The position in the data is saved for you. Pass other state in `stateful=`."
                )
        self._datamodule, module = datamodule, self._module
        objects = {"datamodule": datamodule} | dict.fromkeys(LOADERS)
        call = replace(self._call, stage=stage, objects=objects, hyperparameters=[], **limits)
        self._call = replace(self._call, **limits)

        def attached() -> Session:
            session = self._session(call)
            session.load_training_data = load and partial(load, call)
            return session

        owners = [module] if datamodule is None else [datamodule, module]
        kept = {}
        if stage == "fit" and self._hooks.step:  # a run that goes on keeps its sums, even if `setup` makes them anew
            kept = attributes.ChangedAttributes(module, self._hooks.saved["attributes"]).state_dict()
        with attached(), self._keeping_trained_layers():
            for owner in owners:
                if overrides(owner, "prepare_data"):
                    ranks, per_node = world(), getattr(owner, "prepare_data_per_node", True)
                    with ranks.main_first():
                        if ranks.is_main or (per_node and ranks.local_rank == 0):
                            owner.prepare_data()
                    ranks.barrier()
            for owner in owners:
                owner.setup(stage=stage)
            module.configure_model()
        attributes.load(module, kept, _device_of(module))
        if stage != "fit" and not self._has_trained:
            self._build(None)
        yield call, attached
        with attached():
            for owner in owners:
                owner.teardown(stage=stage)

    def _session(self, call: Call) -> Session:
        """The module in this process, where the last call left the run."""
        session = Session(self._module, call)
        session.epoch, session.step = self._hooks.epoch, self._hooks.step
        session.logs.load_state_dict(self._hooks.saved["logs"])
        return session

    @contextmanager
    def _running(self, call: Call) -> Iterator[None]:
        """Around a call of the Trainer. Afterwards the module has the Python state that the ranks gave theirs."""
        module, hooks, calls = self._module, self._hooks, self._hooks.calls
        named = checks.names_in(module)
        if any(overrides(self._datamodule, hook) for hook in TRANSFER_HOOKS):
            named |= {"datamodule", *checks.names_in(self._datamodule)}
        # What no code names is not sent to the workers, since a data module may be large or may not pickle.
        hooks.call = replace(call, objects={k: v for k, v in call.objects.items() if k in named or v is None})
        try:
            yield
        finally:
            if hooks.calls != calls:
                attributes.load(module, hooks.saved["attributes"], _device_of(module))
                session = self._session(call)
                session.stage = "finished"
                for each in attributes.lightning_modules(module).values():
                    vars(each).update(session.cast_dtype(), **{"_trainer": Finished(session)} if hooks.step else {})


def _device_of(module: Any) -> torch.device:
    return next((each.device for each in module.parameters()), torch.device("cpu"))
