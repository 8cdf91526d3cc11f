"""What watches a run, through the Trainer."""

import csv
import json
import os
import re
import signal
import time

import numpy
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn

import abreast
from abreast.callbacks import Callback, Checkpoint, CSVLogger, Gradients, Profile, TimeLimit
from abreast.cli import main
from abreast.errors import AbreastWarning
from tests.callbacks.records import Keeper, read_log
from tests.reference import assert_same_weights, loss_of, make_loader, make_model, make_sgd, plain_loop

one_and_two = pytest.mark.parametrize("devices", [1, 2])


def step(model, batch):
    x, y = batch
    logits = model(x)
    return abreast.Output(F.cross_entropy(logits, y), preds=logits, target=y)


def make_trainer(*callbacks, step=step, **options):
    model = make_model()
    options = {"devices": 1, "progress": False, **options}
    return abreast.Trainer(model, make_sgd(model), step, callbacks=callbacks, **options)


def whole_loss(model, loader):
    return loss_of(model, loader.dataset.tensors).item()


class Diary(Callback):
    def __init__(self):
        self.entries = []
        for event in vars(Callback):
            if not event.startswith("_"):
                setattr(self, event, lambda run, *_, event=event: self.entries.append(f"{event}@{run.step}"))


def test_events_come_in_the_documented_order():
    diary = Diary()
    make_trainer(diary).fit(make_loader(16), make_loader(4), epochs=1, validate_every=1, trial_batches=1)
    expected = """setup@0 on_fit_start@0 on_epoch_start@0
        on_step_start@0 on_gradients@0 on_step_end@1 on_validation_start@1 on_logs@1 on_validation_end@1
        on_step_start@1 on_gradients@1 on_step_end@2 on_validation_start@2 on_logs@2 on_validation_end@2
        on_epoch_end@2 on_fit_end@2 teardown@2"""
    assert diary.entries == expected.split()


@one_and_two
def test_what_is_logged_shown_and_reported_is_what_a_plain_loop_gives(devices, tmp_path, capsys):
    def build():
        model = make_model()
        groups = [{"params": model[0].parameters()}, {"params": model[2].parameters(), "lr": 0.02}]
        optimizer = torch.optim.SGD(groups, lr=0.1)
        return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    def eval_step(model, batch):
        output = step(model, batch)
        output.loss = 3 * output.loss
        return output

    train, val = make_loader(), {"near": make_loader(11), "far": make_loader(23)}
    plain, optimizer, scheduler = build()
    losses, rows = [], {}
    for number, batch in enumerate([*train] * 2, start=1):
        losses += plain_loop(plain, optimizer, [batch], scheduler=scheduler)
        if number % 3 == 0 or number % 5 == 0:
            rows[number] = [pytest.approx(3 * whole_loss(plain, loader), abs=1e-9) for loader in val.values()]

    model, optimizer, scheduler = build()
    keeper = Keeper()
    keeper.unpicklable = (n for n in ())
    history = abreast.Trainer(
        model,
        optimizer,
        step,
        scheduler=scheduler,
        eval_step=eval_step,
        metrics={"confusion": abreast.metrics.ConfusionMatrix()},
        devices=devices,
        run_dir=tmp_path,
        callbacks=[keeper, CSVLogger()],
    ).fit(train, val, epochs=2, validate_every=3, trial_batches=1)

    assert {row["step"]: [row["near_loss"], row["far_loss"]] for row in history} == rows
    log = read_log(tmp_path / "log.jsonl")
    assert log[1:] == keeper.records[1:] and [one["kind"] for one in log[-2:]] == ["summary", "end"]
    steps = [one["values"] for one in keeper.of("step")]
    assert [values["loss"] for values in steps] == pytest.approx(losses, abs=1e-9)
    assert [(values["lr/0"], values["lr/1"]) for values in steps] == [(0.1 / 2**n, 0.02 / 2**n) for n in range(10)]
    with (tmp_path / "metrics.csv").open(newline="") as file:
        table = [row for row in csv.DictReader(file) if row["kind"] != "step"]
    assert [row["kind"] for row in table] == ["validation", "epoch", "validation", "validation", "epoch"]
    assert {int(row["step"]): [float(row["near_loss"]), float(row["far_loss"])] for row in table} == rows

    (summary,) = keeper.of("summary")
    assert len(summary["ranks"]) == devices and summary["host_memory"] > 2**25 and summary["steps"] == 10
    assert all(summary["seconds"][phase] > 0 for phase in ("data", "compute", "validation", "saving"))
    shown = capsys.readouterr().err  # only this process shows progress
    assert shown.count("abreast: ") == 1
    assert re.search(f"epoch 2/2  step 10 .*far_loss {history[-1]['far_loss']:.4f} ", shown)

    assert main(["report", str(tmp_path)]) == 0
    page = (tmp_path / "report.html").read_text("utf-8")
    assert all(part in page for part in ("far_confusion", "near_loss", "lr/1", "where the time went", "checkpoint"))


def test_the_trial_of_validation_fails_before_training_and_otherwise_changes_nothing():
    keeper = Keeper()
    with pytest.raises(ZeroDivisionError):
        make_trainer(keeper, eval_step=lambda *_: 1 / 0).fit(make_loader(), make_loader(), trial_batches=1)
    assert not keeper.of("step")
    metrics = {"accuracy": abreast.metrics.Accuracy()}
    tried, untried = (
        make_trainer(metrics=metrics, seed=0).fit(make_loader(shuffle=True), make_loader(), trial_batches=count)
        for count in (2, 0)
    )
    assert tried == untried


def assert_each_step_once(folder, total):
    model = make_model()
    losses = plain_loop(model, make_sgd(model), make_loader(), epochs=total // 5)
    steps = read_log(folder / "log.jsonl", "step")
    assert [one["step"] for one in steps] == list(range(1, total + 1))
    assert [one["values"]["loss"] for one in steps] == pytest.approx(losses, abs=1e-9)
    assert [one["step"] for one in read_log(folder / "log.jsonl", "epoch")] == list(range(5, total + 1, 5))


def test_a_resume_after_a_failure_logs_no_step_twice(tmp_path):
    def failing(model, batch):
        return step(model, batch) if abreast.position().step < 7 else 1 / 0

    with pytest.raises(ZeroDivisionError):
        make_trainer(Checkpoint(every=4), step=failing, run_dir=tmp_path).fit(make_loader(), epochs=2)
    assert read_log(tmp_path / "log.jsonl", "step")[-1]["step"] == 7
    make_trainer(run_dir=tmp_path).fit(make_loader(), epochs=2, resume=True)
    assert_each_step_once(tmp_path, 10)
    assert [one["step"] for one in read_log(tmp_path / "log.jsonl", "event") if one["name"] == "resume"] == [4]


def test_a_restart_after_a_killed_worker_logs_no_step_twice(tmp_path):
    def dying(model, batch):
        if abreast.position().step == 7 and abreast.world().rank == 1 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return step(model, batch)

    trainer = make_trainer(Checkpoint(every=4), step=dying, run_dir=tmp_path, devices=2, restarts=1)
    with pytest.warns(AbreastWarning):
        trainer.fit(make_loader(), make_loader(), epochs=2, validate_every=1)  # validation sends the records on
    assert_each_step_once(tmp_path, 10)


def test_a_failing_logger_does_not_end_the_run():
    broken, model = Keeper(), make_model()
    broken.log = lambda record: 1 / 0
    trainer = make_trainer(broken)
    with pytest.warns(AbreastWarning, match="Keeper failed"):
        trainer.fit(make_loader(), epochs=2)
    plain_loop(model, make_sgd(model), make_loader(), epochs=2)
    assert_same_weights(trainer.model, model)


def test_the_time_that_a_slow_loader_takes_counts_as_data():
    def slow_batches():
        for batch in make_loader():
            time.sleep(0.05)
            yield batch

    keeper = Keeper()
    make_trainer(keeper).fit(slow_batches())
    assert keeper.of("summary")[0]["seconds"]["data"] >= 0.25


@one_and_two
def test_gradients_and_traces_are_those_of_the_chosen_steps(devices, tmp_path):
    plain, expected = make_model(), {}
    optimizer = make_sgd(plain)
    for number, batch in enumerate(make_loader(), start=1):
        gradients = torch.autograd.grad(loss_of(plain, batch), list(plain.parameters()))
        expected[number] = dict(zip(dict(plain.named_parameters()), gradients, strict=True))
        plain_loop(plain, optimizer, [batch], clip=0.01)

    keeper = Keeper()
    watchers = [Gradients(every=2), Gradients("histograms", every=3, names="0.w*"), Gradients("whole", every=5)]
    watchers.append(Profile([2, 3, 5, 6]))
    make_trainer(keeper, *watchers, devices=devices, clip=0.01, run_dir=tmp_path).fit(make_loader())

    assert {one["step"]: one["values"] for one in keeper.of("grad_norm")} == {
        number: {name: pytest.approx(value.norm().item(), abs=1e-9) for name, value in expected[number].items()}
        for number in (2, 4)
    }
    (histogram,) = keeper.of("histogram")
    counts, edges = numpy.histogram(expected[3]["0.weight"], 64)
    assert (histogram["step"], histogram["name"], histogram["counts"]) == (3, "gradient/0.weight", counts.tolist())
    assert histogram["edges"] == pytest.approx(edges.tolist(), abs=1e-9)
    assert os.listdir(tmp_path / "gradients") == ["step-00000005.safetensors"]
    assert_same_weights(load_file(tmp_path / "gradients" / "step-00000005.safetensors"), expected[5])

    assert len(os.listdir(tmp_path / "profile")) == 2 * devices
    for rank in range(devices):
        for stretch, steps in [("2-3", 2), ("5-5", 1)]:
            trace = json.loads((tmp_path / "profile" / f"steps-{stretch}-rank-{rank}.json").read_text())
            assert sum(event.get("name") == "aten::tanh" for event in trace["traceEvents"]) == steps


def test_each_optimizers_gradients_are_taken_before_its_clip_and_sparse_ones_count(tmp_path):
    models = {"a": nn.Embedding(4, 2, sparse=True), "b": nn.Linear(1, 1, bias=False)}
    steps = {
        "a": lambda model, ids: 3 * model["a"](ids).mean(),
        "b": lambda model, ids: 5 * model["b"].weight.sum(),
    }
    keeper = Keeper()
    watchers = [Gradients(every=1), Gradients("histograms", every=1), Gradients("whole", every=1, path=tmp_path)]
    optimizers = {name: torch.optim.SGD(model.parameters(), 0.1) for name, model in models.items()}
    trainer = abreast.Trainer(models, optimizers, steps, devices=1, clip=0.1, callbacks=[keeper, *watchers])
    trainer.fit([torch.tensor([2, 2])])
    assert keeper.of("grad_norm")[0]["values"] == pytest.approx({"a.weight": 1.5 * 2**0.5, "b.weight": 5})
    assert [one["counts"] for one in keeper.of("histogram")] == [[2], [1]]
    assert load_file(tmp_path / "step-00000001.safetensors")["a.weight"][:, 0].tolist() == [0, 0, 1.5, 0]


def test_a_profile_that_is_never_reached_warns_and_one_cut_short_frees_the_profiler(tmp_path):
    with pytest.warns(AbreastWarning, match="Profile traced nothing"):
        make_trainer(Profile(path=tmp_path)).fit(make_loader())
    with pytest.raises(ZeroDivisionError):
        make_trainer(Profile([1], path=tmp_path), step=lambda *_: 1 / 0).fit(make_loader())
    assert not torch.autograd._profiler_enabled()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Gradients("norm"), "Choose one of: 'norms'"),
        (lambda: Gradients(every=0), "every must be"),
        (lambda: Gradients(path="here"), "Leave out path"),
        (lambda: Gradients(names="head.*"), r"no parameter is named like 'head\.\*'.*0\.weight"),
        (lambda: Gradients("whole"), "Gradients has nowhere to write"),
        (lambda: Profile(), "Profile has nowhere to write"),
        (lambda: Profile(5), "such as range"),
        (lambda: Profile(range(3)), "at least 1, not 0"),
        (lambda: Profile(range(1, 10**9)), "1 to 1000"),
        (lambda: Profile(schedule=None), "Leave out schedule"),
        (lambda: TimeLimit(), "a time above 0"),
        (lambda: TimeLimit(hours="2"), "a time above 0"),
        (lambda: TimeLimit(seconds=float("nan")), "a time above 0"),
    ],
)
def test_bad_options_are_refused_before_the_first_step(make, message):
    with pytest.raises(ValueError, match=message):
        make_trainer(make(), abreast.callbacks.Logger(), step=lambda *_: 1 / 0).fit(make_loader())


@pytest.mark.parametrize(("each_fit", "steps_after_resume"), [(False, 3), (True, 6)])
def test_a_time_limit_counts_the_whole_run_or_each_fit(tmp_path, monkeypatch, each_fit, steps_after_resume):
    now = [0.0]
    monkeypatch.setattr("abreast.callbacks.timing.perf_counter", lambda: now[0])

    def minute_long(model, batch):
        now[0] += 60
        return step(model, batch)

    for expected in (3, steps_after_resume):
        trainer = make_trainer(TimeLimit(minutes=2.5, each_fit=each_fit), step=minute_long, run_dir=tmp_path)
        assert trainer.fit(make_loader(), epochs=9, resume=True)[-1]["step"] == expected
        assert read_log(tmp_path / "log.jsonl")[-1]["status"] == "stopped"
        now[0] += 10_000  # the pause between jobs does not count


def test_a_time_limit_stops_all_ranks_and_saves(tmp_path):
    history = make_trainer(TimeLimit(seconds=0.3), devices=2, run_dir=tmp_path).fit(make_loader(), steps=10**9)
    (stop,) = [one for one in read_log(tmp_path / "log.jsonl", "event") if one["name"] == "stop"]
    assert stop["message"] == "The time limit of 300 ms is reached."
    assert (tmp_path / "checkpoints" / f"step-{stop['step']:08}").is_dir()
    assert not history or history[-1]["step"] == stop["step"]
