"""What from_lightning cannot make exact is named, before training where that is possible."""

import ast
import importlib
import inspect
from pathlib import Path

import pytest
import torch

import abreast
from abreast.callbacks import Checkpoint
from abreast.errors import AbreastWarning, SetupError

backend = pytest.mark.backend


def test_the_adapter_uses_only_the_public_interface():
    sources = list((Path(abreast.__file__).parent / "lightning").glob("*.py"))
    manual = "".join(page.read_text(encoding="utf-8") for page in (Path(__file__).parents[2] / "docs").glob("*.md"))
    used, private = set(), []
    inherited = {name for name in dir(abreast.Trainer(torch.nn.Linear(1, 1))) if name[0] == "_" != name[1]}
    for source, node in ((path, node) for path in sources for node in ast.walk(ast.parse(path.read_bytes()))):
        if isinstance(node, ast.Import):
            private += [each.name for each in node.names if each.name.startswith(("abreast", "lightning", "pytorch_l"))]
        elif isinstance(node, ast.ImportFrom) and node.module.startswith(("abreast", "lightning", "pytorch_l")):
            if not node.module.startswith("abreast.lightning"):
                public = vars(importlib.import_module(node.module)).get("__all__", ())
                names = {each.name for each in node.names} if node.module != "abreast.errors" else set()
                is_package = node.module.removeprefix("abreast.") in ("abreast", *abreast.__all__)
                private += sorted(names - set(public)) if is_package else [node.module]
        elif isinstance(node, ast.Attribute):
            owner = ast.unparse(node.value).split(".")[-1]
            used |= {node.attr} if owner in ("run", "engine", "world", "_world", "ranks", "at") else set()
            private += [node.attr] if node.attr in inherited and source.name == "trainer.py" else []
    assert {"emit", "batch", "filler", "all_gather_object"} <= used
    assert private + [name for name in used if f"`{name}" not in manual and f".{name}" not in manual] == []


def test_a_module_of_another_kind_is_refused():
    with pytest.raises(TypeError, match="takes a LightningModule, not a Linear"):
        abreast.from_lightning(torch.nn.Linear(2, 2))


@backend
def test_each_hook_of_lightning_is_served_or_refused(modules, tmp_path):
    from abreast.lightning.checks import REFUSED_HOOKS

    hooks = modules.pl.core.hooks
    names = {name for each in (hooks.ModelHooks, hooks.DataHooks, hooks.CheckpointHooks) for name in vars(each)}
    names = {name for name in names if name[0] != "_"} - REFUSED_HOOKS.keys()
    called = set()

    def noting(name):
        def hook(self, *arguments, **named):
            called.add(name)
            return modules.loader(4) if name.endswith("dataloader") else next(iter(arguments), None)

        return hook

    steps = dict.fromkeys(["validation_step", "test_step", "predict_step"], lambda self, batch: batch[0])
    module = type("Everything", (modules.Plain,), {name: noting(name) for name in names} | steps)()
    for epochs in (1, 2):
        trainer = abreast.from_lightning(module, run_dir=tmp_path, callbacks=[Checkpoint(best=False)], progress=False)
        trainer.fit(epochs=epochs, resume=True)
    trainer.test(), trainer.predict()
    assert called == names


@backend
def test_all_that_is_not_served_is_named_at_once(modules):
    class Old(modules.Plain):
        def optimizer_step(self, *arguments): ...

        def validation_epoch_end(self, outputs): ...

        def on_train_epoch_end(self):
            self.trainer.save_checkpoint("a.ckpt")
            [self.logger.experiment.add_embedding(each) for each in self.parameters()]

        def on_save_checkpoint(self, checkpoint):
            checkpoint["state_dict"].clear()

    with pytest.raises(SetupError) as caught:
        abreast.from_lightning(Old())
    assert [line.split(". ")[0] for line in str(caught.value).split("\n- ")[1:]] == [
        "Old.optimizer_step",
        "Old.validation_epoch_end",
        "self.trainer.save_checkpoint in Old.on_train_epoch_end",
        "self.logger.experiment.add_embedding in Old.on_train_epoch_end",
        "checkpoint['state_dict'] in Old.on_save_checkpoint",
    ]


def report(module, logger=None):
    return logger.experiment.log({}) if logger else module.trainer.fit_loop


@backend
def test_a_use_is_found_however_it_is_written(modules):
    class Hidden(modules.Plain):
        def on_fit_start(self):
            if isinstance(self.net, torch.nn.Module) and hasattr(self, "net"):
                self.trainer.checkpoint_callback.reset()

        def on_train_start(this):
            trainer, writer = this.trainer, this.logger.experiment
            writer.add_graph(trainer.profiler)
            this.writer.add_audio()

        def setup(self, stage):
            self.writer = self.logger.experiment
            for logger in self.loggers:
                logger.watch(getattr(self.trainer, "accelerator"))  # noqa: B009

        def on_train_epoch_start(self):
            self.trainer.optimizers = []
            self.trainer.limit_val_batches = 0
            self.trainer.callback_metrics["score"] = 1

        def on_train_batch_start(self, batch, batch_idx):
            return -1 if batch_idx == 2 else None

        def on_train_end(self):
            report(self)
            self.send(trainer=self.trainer)

        def send(self, trainer):
            if not isinstance(trainer.logger, modules.pl.loggers.WandbLogger):
                report(None, trainer.logger)
                trainer.logger.finalize()

    with pytest.raises(SetupError) as caught:
        abreast.from_lightning(Hidden())
    assert {line.split(". ")[0].replace("Hidden.", "") for line in str(caught.value).split("\n- ")[1:]} == {
        "self.trainer.checkpoint_callback in on_fit_start",
        "self.trainer.profiler in on_train_start",
        "self.logger.experiment.add_graph in on_train_start",
        "self.logger.experiment.add_audio in on_train_start",
        "self.trainer.accelerator in setup",
        "self.logger.watch in setup",
        "An assignment to self.trainer.optimizers in on_train_epoch_start",
        "An assignment to self.trainer.limit_val_batches in on_train_epoch_start",
        "A change to self.trainer.callback_metrics in on_train_epoch_start",
        "`return -1` in on_train_batch_start",
        "self.trainer.fit_loop in report",
        "self.logger.experiment.log in report",
        "self.logger.finalize in send",
    }


@backend
def test_code_that_cannot_be_reached_is_not_refused(modules):
    wandb = modules.pl.loggers.WandbLogger

    class Careful(modules.Plain):
        def __init__(self, uploads=False):
            super().__init__()
            self.uploads = uploads

        @property
        def has_wandb(self):
            return isinstance(self.logger, wandb)

        def upload(self):
            self.logger.experiment.log({})

        def on_train_start(self):
            self.watches = hasattr(self.logger, "watch")
            if self.has_wandb or self.uploads or self.trainer.world_size > 1:
                self.upload()
            if "Wandb" in type(self.logger).__name__:
                self.upload()
            [each.watch() for each in self.loggers if isinstance(each, wandb)]
            try:
                self.trainer.fit_loop.reset()
            except AttributeError:
                self.reached = getattr(self.trainer, "profiler", None) and self.trainer.profiler.describe()

        def on_train_end(self):
            if self.logger is None or not self.watches:
                return
            self.logger.watch()

    abreast.from_lightning(module := Careful(), progress=False).fit(modules.loader(8))
    assert module.reached is None
    with pytest.raises(SetupError, match=r"experiment\.log in Careful\.upload"):
        abreast.from_lightning(Careful(uploads=True))


SOURCELESS = """
class Cell(Plain):
    def on_train_epoch_end(self):
        writer = self.logger.experiment
        if self.current_epoch % 5 == 4:
            self.trainer.save_checkpoint("a.ckpt")
        with torch.no_grad():
            writer.add_graph(self)
        self.finish()

    def finish(self):
        self.trainer.limit_val_batches = 0

    def on_train_start(self):
        if hasattr(self.logger, "watch"):
            self.logger.watch(self)

    def on_train_end(self):
        if self.trainer.world_size == 1:
            return
        self.trainer.strategy.teardown()

    def on_fit_end(self):
        try:
            self.trainer.profiler.describe()
        except AttributeError:
            pass
"""


@backend
def test_a_module_with_no_source_is_refused_for_its_unguarded_uses(modules):
    exec(SOURCELESS, names := {"Plain": modules.Plain, "torch": torch, "__name__": "__main__"})
    with pytest.raises(SetupError) as caught:
        abreast.from_lightning(names["Cell"]())
    assert [line.split(". ")[0] for line in str(caught.value).split("\n- ")[1:]] == [
        "self.trainer.save_checkpoint in Cell.on_train_epoch_end",
        "self.logger.experiment.add_graph in Cell.on_train_epoch_end",
        "An assignment to self.trainer.limit_val_batches in Cell.finish",
    ]


@backend
@pytest.mark.parametrize("result, place", [(torch.ones(()), "result"), ({"index": 0}, r"result\['index'\]")])
def test_a_prediction_for_a_whole_batch_is_named(modules, result, place):
    module = type("Scalar", (modules.Plain,), {"predict_step": lambda self, batch: result})()
    with pytest.raises(SetupError, match=f"predict_step gives one value for the batch in its {place}"):
        abreast.from_lightning(module).predict(modules.loader(8))


@backend
@pytest.mark.parametrize(
    "members, message",
    [
        ({"automatic_optimization": False}, "automatic_optimization.*examples/gan.py"),
        ({"configure_callbacks": lambda self: [object()]}, "configure_callbacks"),
        ({"training_step": lambda self, dataloader_iter: None}, "dataloader_iter"),
        ({"training_step": lambda module, batch: module.trainer.profiler}, r"self\.trainer\.profiler"),
        ({"training_step": lambda self, batch: {"logits": batch[0]}}, 'Add the key "loss"'),
        ({"training_step": lambda self, batch: self.all_gather(batch[0])}, "BatchLoss"),
        ({"on_train_batch_start": lambda self, batch, index: int("-1")}, "returned -1"),
        ({"on_fit_start": lambda self: self.log("early", 1)}, "cannot be called in on_fit_start"),
        ({"configure_optimizers": lambda self: []}, "must give one torch.optim.Optimizer"),
        (
            {"validation_step": lambda self, batch: self.kept.append(self.loss(batch).sqrt())},
            r"self\.kept is not a mean, a sum",
        ),
    ],
)
def test_a_module_is_refused_before_any_update(modules, members, message):
    module = type("Odd", (modules.Plain,), members)()
    module.kept, before = [], module.net[0].weight.clone()
    with pytest.raises(SetupError, match=message):
        abreast.from_lightning(module, micro_batch_size=4, progress=False).fit(modules.Data())
    assert module.net[0].weight.equal(before)
    assert "log" not in vars(module) and module._trainer is None


@backend
def test_a_logged_value_that_depends_on_the_cut_is_announced(modules):
    class Root(modules.Plain):
        def validation_step(self, batch):
            self.log("rmse", self(batch[0]).square().mean().sqrt())

    with pytest.warns(AbreastWarning, match=r"self.log\('rmse'\) in validation_step is not a mean"):
        abreast.from_lightning(Root(), micro_batch_size=4).evaluate(modules.Data())


@backend
def test_state_that_is_carried_between_cut_batches_is_named(modules):
    class Recurrent(modules.Plain):
        hidden = 0

        def training_step(self, batch):
            output = self(batch[0]) + self.hidden
            self.hidden = output.detach()
            return output.square().mean()

    with pytest.raises(SetupError, match=r"self\.hidden has what it stored for the whole batch"):
        abreast.from_lightning(Recurrent(), micro_batch_size=4, progress=False).fit(modules.loader(16))


@backend
def test_lightnings_options_get_an_error_that_names_ours(modules):
    from abreast.lightning.options import OURS

    theirs = set(inspect.signature(modules.pl.Trainer).parameters)
    assert theirs - OURS.keys() <= {"devices", "strategy", "precision", "callbacks"}
    module = modules.Plain()
    for options, message in [
        ({"max_epochs": 3}, r"fit\(epochs=...\)"),
        ({"val_check_interval": 0.5}, r"only if N divides len\(loader\)"),
        ({"accumulate_grad_batches": 2}, "micro_batch_size"),
        ({"precision": "bf16-mixed"}, "precision='bf16'"),
        ({"callbacks": [modules.pl.callbacks.EarlyStopping("x")]}, "takes abreast's"),
        ({"scheduler": None}, "configure_optimizers"),
        ({"epochs": 3}, r"fit\(epochs=...\)"),
    ]:
        with pytest.raises((TypeError, SetupError), match=message):
            abreast.from_lightning(module, **options)
    with pytest.raises(TypeError, match="resume=True"):
        abreast.from_lightning(module).fit(modules.Data(), ckpt_path="last")
    with pytest.raises(TypeError, match=r"len\(loader\) // 2"):
        abreast.from_lightning(module).fit(modules.Data(), validate_every=0.5)
    with pytest.raises(SetupError, match="has no test_step"):
        abreast.from_lightning(module).test(modules.Data())


@backend
def test_a_setup_that_would_discard_the_trained_layers_is_refused(modules):
    trainer = abreast.from_lightning(module := modules.Hooked(), progress=False)
    trainer.fit(modules.Data())
    trained = module.net
    with pytest.raises(SetupError, match="made its trained layers anew"):
        trainer.evaluate()
    assert module.net is trained
