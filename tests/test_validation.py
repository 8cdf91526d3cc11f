"""When validation runs, what it computes, and the scores that callbacks add to it."""

import copy

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch.optim.lr_scheduler import ReduceLROnPlateau

import abreast
from abreast.callbacks import Callback, Checkpoint, EarlyStopping
from abreast.errors import AbreastWarning, DataError, SetupError
from abreast.metrics import Accuracy
from abreast.optim import OnMetric
from tests.reference import assert_same_weights, loss_of, make_loader, make_model, make_sgd, plain_loop
from tests.support.training import Records, few_layouts

pytestmark = pytest.mark.filterwarnings("error::abreast.errors.AbreastWarning")


def make_trainer(step=loss_of, layout=(1, None), model=None, optimizer=None, **options):
    model = model or make_model()
    options = {"devices": layout[0], "micro_batch_size": layout[1], "progress": False, "seed": 0, **options}
    return abreast.Trainer(model, optimizer or make_sgd(model), step, **options)


def with_preds(model, batch):
    logits = model(batch[0])
    return abreast.Output(F.cross_entropy(logits, batch[1]), preds=logits, target=batch[1])


def whole_loss(model, loader):
    return loss_of(model, loader.dataset.tensors).item()


def validated(history):
    return [row["step"] for row in history if "val_loss" in row]


def test_every_nth_epoch_is_validated_and_only_those_count(tmp_path):
    train, val, plain = make_loader(16), make_loader(11), make_model()
    optimizer, expected = make_sgd(plain), []
    plateau = ReduceLROnPlateau(optimizer, patience=0, threshold=0.9)
    for epoch in range(1, 8):
        plain_loop(plain, optimizer, train)
        if epoch % 2 == 0:
            expected.append(whole_loss(plain, val))
            plateau.step(expected[-1])

    for epochs in (3, 7):  # the schedule is the run's, so a pause leaves no trace
        model = make_model()
        optimizer = make_sgd(model)
        scheduler = OnMetric(ReduceLROnPlateau(optimizer, patience=0, threshold=0.9), "val_loss")
        callbacks = [EarlyStopping(patience=3)]
        trainer = make_trainer(
            model=model, optimizer=optimizer, scheduler=scheduler, callbacks=callbacks, run_dir=tmp_path
        )
        history = trainer.fit(train, val, epochs=epochs, validate_every_epochs=2, resume=True)
    assert len(history) == 7 and validated(history) == [4, 8, 12]
    assert history["val_loss"][1::2] == pytest.approx(expected, abs=1e-9)
    assert_same_weights(model, plain)


@pytest.mark.parametrize("has_length", [True, False])
def test_validation_by_steps_also_falls_on_the_end_of_an_epoch_that_has_none(has_length):
    class Stream:
        def __iter__(self):
            return iter(make_loader(16))

    train = make_loader(16) if has_length else Stream()
    history = make_trainer().fit(train, make_loader(8), epochs=5, validate_every=3, validate_every_epochs=4)
    assert validated(history) == [3, 6, 8, 9]


def test_a_schedule_that_cannot_be_kept_is_named():
    with pytest.raises(SetupError, match="need validation data"):
        make_trainer().fit(make_loader(), epochs=4, validate_every_epochs=2)
    with pytest.raises(ValueError, match="validate_every_epochs must be a whole number"):
        make_trainer().fit(make_loader(), make_loader(), validate_every_epochs=0)
    with pytest.warns(AbreastWarning, match="no epoch of this fit is validated"):
        make_trainer().fit(make_loader(8), make_loader(8), validate_every_epochs=2)
    with pytest.raises(SetupError, match="Unknown metric 'val_los'"):
        trainer = make_trainer(callbacks=[EarlyStopping("val_los", mode="min")])
        trainer.fit(make_loader(8), make_loader(8), epochs=4, validate_every_epochs=2)
    assert len(trainer.history) == 2


@few_layouts
def test_named_loaders_with_their_own_metrics_and_positions(layout):
    def step(model, batch):
        at, output = abreast.position(), with_preds(model, batch)
        output.logs = {"index": at.batch, "name": [None, "near", "far"].index(at.loader)}
        return output

    loaders = {"near": make_loader(11), "far": make_loader(20)}
    counted = {"count": lambda preds, target: len(target)}
    trainer = make_trainer(step, layout, metrics=counted, eval_metrics={"accuracy": Accuracy()})
    (row,), values = trainer.fit(make_loader(16), loaders), trainer.evaluate(loaders)
    expected = {}
    for number, (name, loader) in enumerate(loaders.items(), 1):
        x, y = loader.dataset.tensors
        own = {
            "loss": whole_loss(trainer.model, loader),
            "index": sum(k // 8 for k in range(len(x))) / len(x),
            "name": number,
            "count": len(x),
            "accuracy": (trainer.model(x).argmax(1) == y).double().mean().item(),
        }
        expected |= {f"{name}_{key}": value for key, value in own.items()}
    assert values == pytest.approx(expected, abs=1e-9)
    training = {"epoch": 0, "step": 2, "loss": row["loss"], "index": 0.5, "name": 0, "count": 16}
    assert row == pytest.approx(training | expected, abs=1e-9)


def test_evaluate_gives_each_named_loader_its_step():
    steps = {"a": loss_of, "b": lambda model, batch: 2 * loss_of(model, batch)}
    trainer, loader = make_trainer(eval_step=steps), make_loader()
    loss = whole_loss(trainer.model, loader)
    assert trainer.evaluate({"b": loader, "a": loader}) == pytest.approx({"b_loss": 2 * loss, "a_loss": loss})
    with pytest.raises(SetupError, match="none for 'c'"):
        trainer.evaluate({"a": loader, "c": loader})
    with pytest.raises(SetupError, match="named by text"):
        trainer.evaluate({0: loader})
    with pytest.raises(DataError, match="not batches"):
        trainer.evaluate({"a": loader.dataset})
    with pytest.raises(SetupError, match="in `metrics` and in `eval_metrics`"):
        make_trainer(metrics={"accuracy": Accuracy()}, eval_metrics={"accuracy": Accuracy()})


def test_an_evaluation_step_may_give_only_logs_but_not_nothing():
    loader = make_loader()
    trainer = make_trainer(eval_step=lambda model, batch: abreast.Output(None, logs={"y": batch[1].double().mean()}))
    assert trainer.evaluate(loader)["y"] == pytest.approx(loader.dataset.tensors[1].double().mean().item())
    with pytest.warns(AbreastWarning, match="gave no loss.*from_lightning"):
        make_trainer(eval_step=lambda model, batch: None).fit(loader, loader)


def slope_loss(model, batch):
    x = batch[0].clone().requires_grad_()
    (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    return slope.square().mean()


def attacked_loss(model, batch):
    """Its `backward` also leaves gradients on the weights, which training must not see."""
    x = batch[0].clone().requires_grad_()
    loss_of(model, (x, batch[1])).backward()
    return loss_of(model, (x + 0.1 * x.grad.sign(), batch[1]))


@pytest.mark.parametrize(("layout", "strategy"), [((1, None), "ddp"), ((2, 3), "ddp")])
def test_validation_can_take_gradients(layout, strategy):
    check_gradients_in_validation(layout, strategy)


@pytest.mark.backend
@pytest.mark.parametrize("strategy", ["fsdp", "torch-ddp"])
def test_validation_can_take_gradients_under_other_strategies(strategy):
    check_gradients_in_validation((2, 3), strategy)


def check_gradients_in_validation(layout, strategy):
    train, val, plain = make_loader(16), make_loader(11), make_model()
    plain_loop(plain, make_sgd(plain), train, epochs=2)
    steps = {"slope": torch.enable_grad()(slope_loss), "attack": torch.enable_grad()(attacked_loss)}
    trainer = make_trainer(layout=layout, eval_step=steps, strategy=strategy)
    row = trainer.fit(train, {"slope": val, "attack": val}, epochs=2)[-1]
    assert_same_weights(trainer.model, plain)
    assert row["slope_loss"] == pytest.approx(slope_loss(plain, val.dataset.tensors).item(), abs=1e-9)
    assert row["attack_loss"] == pytest.approx(attacked_loss(plain, val.dataset.tensors).item(), abs=1e-9)


def test_a_gradient_under_no_grad_names_the_remedy():
    with pytest.raises(RuntimeError) as raised:
        make_trainer(slope_loss).evaluate(make_loader())
    assert "@torch.enable_grad()" in raised.value.__notes__[0]


class Score(Callback):
    """Only rank 0 knows it, and only after every second epoch."""

    VALUES = (1.0, 3.0, 2.0, 2.5, 9.0)

    def on_logs(self, run):
        if run.world.is_main:
            run.logs["fid"] = None if run.epoch % 2 else torch.tensor([self.VALUES[run.epoch // 2 - 1]])


@few_layouts
def test_a_callbacks_score_drives_best_early_stopping_and_schedules(layout, tmp_path):
    train, plain = make_loader(16), make_model()
    optimizer = make_sgd(plain)
    plateau = ReduceLROnPlateau(optimizer, "max", patience=0)
    for score in Score.VALUES[:4]:
        plain_loop(plain, optimizer, train, epochs=2)
        plateau.step(score)
        if score == 3:
            best = copy.deepcopy(plain)

    model, records = make_model(), Records()
    optimizer = make_sgd(model)
    scheduler = OnMetric(ReduceLROnPlateau(optimizer, "max", patience=0), "fid")
    callbacks = [EarlyStopping("fid", mode="max", patience=2), Checkpoint(best="fid", mode="max"), records, Score()]
    trainer = make_trainer(
        loss_of, layout, model, optimizer, scheduler=scheduler, callbacks=callbacks, run_dir=tmp_path
    )
    history = trainer.fit(train, epochs=20)
    scores = [None, 1.0, None, 3.0, None, 2.0, None, 2.5]
    assert [row.get("fid") for row in history] == scores and "fid" not in history[0]
    assert [each["values"].get("fid") for each in records.all if each["kind"] == "epoch"] == scores
    assert_same_weights(model, plain)
    assert_same_weights(load_file(tmp_path / "checkpoints/best/weights.safetensors"), best)


@pytest.mark.parametrize(
    ("logs", "error", "words"),
    [
        ({"bleu": torch.ones(2)}, TypeError, r"Tensor of shape \(2,\)"),
        ({"bleu": "good"}, TypeError, "is a str"),
        ({3: 1.0}, TypeError, "named by text"),
        ({"step": 0}, SetupError, "places the row"),
    ],
)
def test_a_score_is_one_number_with_a_name(logs, error, words):
    class Adds(Callback):
        def on_logs(self, run):
            run.logs.update(logs)

    with pytest.raises(error, match=words):
        make_trainer(callbacks=[Adds()]).fit(make_loader(8))


def test_a_score_that_comes_too_late_is_pointed_to_on_logs():
    class Late(Callback):
        def on_epoch_end(self, run):
            run.logs["bleu"] = 1.0

    with pytest.warns(AbreastWarning, match="Add it in `on_logs`"):
        assert make_trainer(callbacks=[Late()]).fit(make_loader(8))["bleu"] == [1.0]
    with pytest.raises(SetupError, match=r"Unknown metric 'bleu'.*`on_logs`"):
        make_trainer(callbacks=[EarlyStopping("bleu", mode="max"), Late()]).fit(make_loader(8))


@pytest.mark.parametrize("event", ["on_logs", "on_step_end"])
def test_a_model_that_a_callback_leaves_in_eval_mode_is_named(event):
    class Samples(Callback):
        def __init__(self):
            setattr(self, event, lambda run: run.model.eval())

    class Repairs(Callback):
        def on_step_start(self, run):
            run.model.train()

    with pytest.warns(AbreastWarning, match=f"{event} left the Sequential in eval mode"):
        make_trainer(callbacks=[Samples()]).fit(make_loader(8), epochs=2)
    make_trainer(callbacks=[Samples(), Repairs()]).fit(make_loader(8), epochs=2)
