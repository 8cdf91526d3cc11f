"""A step's total weight, the run's total of it, and a run's length in it."""

import csv
import itertools
import shutil

import pytest
import torch
import torch.nn.functional as F

import abreast
from abreast.callbacks import Callback, CSVLogger
from abreast.callbacks.loggers.scalars import scalars
from abreast.errors import AbreastWarning, CheckpointError, DataError
from tests.callbacks.records import read_log
from tests.checkpoint.golden import make as golden
from tests.emergency.faults import quietly
from tests.reference import assert_same_weights, loss_of, make_loader, make_model, make_sgd, plain_loop
from tests.support.training import Records

pytestmark = pytest.mark.filterwarnings("error::abreast.errors.AbreastWarning")

BATCHES = [*make_loader()] * 4
WEIGHTS = [int((y != 0).sum()) for _, y in BATCHES]
TOTALS = list(itertools.accumulate(WEIGHTS))


def masked_loss(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1], ignore_index=0)


def masked(model, batch):
    return abreast.Output(masked_loss(model, batch), weight=(batch[1] != 0).sum())


def whole(model, batch):
    loss = abreast.BatchLoss(lambda logits, y: F.cross_entropy(logits, y, ignore_index=0), model(batch[0]), batch[1])
    return abreast.Output(loss, weight=(batch[1] != 0).sum())


def weighed_by_function(model, batch):
    return abreast.BatchLoss(lambda logits, y: masked(lambda x: x, (logits, y)), model(batch[0]), batch[1])


def after(batches):
    model = make_model()
    plain_loop(model, make_sgd(model), batches, loss=masked_loss)
    return model


def trainer_for(step=masked, **options):
    model = make_model()
    return abreast.Trainer(model, make_sgd(model), step, **{"devices": "cpu", "progress": False, **options})


class Seen(Callback):
    def __init__(self):
        self.pairs = []

    def on_step_end(self, run):
        self.pairs.append((run.result.weight, run.tokens))


def counts(records):
    return [(record["weight"], record["tokens"]) for record in records if record["kind"] == "step"]


@pytest.mark.parametrize("step", [masked, whole, weighed_by_function])
@pytest.mark.parametrize(("execution", "size"), [("eager", None), ("eager", 1), ("no-read", 3)])
def test_the_step_that_reaches_the_total_is_the_last(step, execution, size):
    seen, records = Seen(), Records()
    trainer = trainer_for(step, execution=execution, micro_batch_size=size, callbacks=[seen, records])
    trainer.fit(make_loader(), tokens=float(TOTALS[5] + 1))
    assert seen.pairs == counts(records.all) == list(zip(WEIGHTS, TOTALS, strict=True))[:7]
    assert_same_weights(trainer.model, after(BATCHES[:7]))
    assert [sorted(row) for row in trainer.history] == [["epoch", "loss", "step"]] * 2


def test_with_no_reads_each_record_has_its_own_total_and_a_bad_weight_adds_nothing():
    def step(model, batch):
        output = masked(model, batch)
        return abreast.Output(output.loss, weight=output.weight * (torch.nan if abreast.position().step == 5 else 1))

    records = Records()
    with pytest.warns(AbreastWarning, match="skipped"):
        trainer_for(step, execution="no-read", callbacks=[records]).fit(make_loader(), steps=6)
    assert counts(records.all) == [*zip(WEIGHTS[:5], TOTALS, strict=False), (0, TOTALS[4])]


@pytest.mark.parametrize(
    ("goal", "rows"),
    [
        ({"tokens": TOTALS[4]}, [5]),
        ({"tokens": TOTALS[6], "steps": 3}, [3]),
        ({"tokens": TOTALS[6], "epochs": 1}, [5]),
        ({"tokens": TOTALS[1], "steps": 9, "epochs": 3}, [2]),
    ],
)
def test_the_first_total_that_is_reached_ends_the_run(goal, rows):
    trainer = trainer_for()
    assert trainer.fit(make_loader(), **goal)["step"] == rows
    with pytest.warns(AbreastWarning, match=f"already done {TOTALS[rows[0] - 1]} tokens"):
        trainer.fit(make_loader(), **goal)
    assert trainer.fit(make_loader(), tokens=TOTALS[10])["step"] == [5, 10, 11]
    assert_same_weights(trainer.model, after(BATCHES[:11]))


@pytest.mark.parametrize("size", [None, 1, 3])
def test_the_rounding_of_fractional_weights_does_not_move_the_last_step(size):
    def step(model, batch):
        return abreast.Output(loss_of(model, batch), weight=0.1 * len(batch[1]))

    assert trainer_for(step, micro_batch_size=size).fit(make_loader(80), tokens=4)[-1]["step"] == 5


def test_a_skipped_step_counts():
    def step(model, batch):
        output = masked(model, batch)
        return abreast.Output(output.loss * (torch.nan if abreast.position().step == 1 else 1), weight=output.weight)

    trainer = trainer_for(step)
    with pytest.warns(AbreastWarning, match="skipped"):
        assert trainer.fit(make_loader(), tokens=TOTALS[2])["step"] == [3]
    assert_same_weights(trainer.model, after([BATCHES[0], BATCHES[2]]))


def test_of_several_steps_the_first_that_runs_counts():
    model, seen = make_model(), Seen()
    optimizers = {"a": make_sgd(model[0]), "b": make_sgd(model[2])}
    steps = {"a": masked, "b": lambda model, batch: abreast.Output(loss_of(model, batch), weight=100)}
    options = {"every": {"a": 2, "b": 3}, "callbacks": [seen], "devices": "cpu", "progress": False}
    abreast.Trainer(model, optimizers, steps, **options).fit(make_loader(), steps=6)
    weights = [0, WEIGHTS[1], 100, WEIGHTS[3], 0, WEIGHTS[5]]
    assert seen.pairs == list(zip(weights, itertools.accumulate(weights), strict=True))


def test_in_your_own_loop_a_batch_counts_once():
    engine = abreast.Engine(make_model(), step=masked, devices="cpu")
    weights = [engine.backward(batch).weight for batch in engine.batches(make_loader()) for _ in range(2)]
    assert (weights[::2], weights[1::2], engine.tokens) == (WEIGHTS[:5], WEIGHTS[:5], TOTALS[4])


def test_with_no_weight_samples_are_counted_and_logged_only_if_asked_for():
    seen, records = Seen(), Records()
    trainer = trainer_for(loss_of, callbacks=[seen, records])
    trainer.fit(make_loader(), steps=1)
    assert not any("weight" in record for record in records.all)
    with pytest.warns(AbreastWarning, match="`tokens` counts samples"):
        trainer.fit(make_loader(), tokens=17)
    assert seen.pairs == [(8, 8), (8, 16), (8, 24)]


@pytest.mark.parametrize(("data", "steps"), [(BATCHES[:2], 100), (itertools.repeat(BATCHES[0]), 1000)])
def test_steps_of_weight_0_do_not_go_on_for_ever(data, steps):
    with pytest.raises(DataError, match=f"last {steps} steps had weight 0"):
        quietly(trainer_for(lambda model, batch: None).fit, data, tokens=10)


@pytest.mark.parametrize("tokens", [0, -1.0, 2.5, float("inf"), float("nan"), True, "1e9"])
def test_the_total_is_a_whole_number(tokens):
    with pytest.raises(ValueError, match="tokens must be a whole number"):
        trainer_for().fit(make_loader(), tokens=tokens)


def test_a_run_from_before_the_count_has_no_total(tmp_path):
    run_dir = shutil.copytree(golden.HERE / "v2-plain", tmp_path / "run")
    for steps in (6, 7):  # also after it has gone on and saved
        trainer = golden.make_trainer(run_dir, golden.Box(), devices="cpu")
        with pytest.raises(CheckpointError, match=f"how many its {steps - 1} steps had"):
            trainer.fit(golden.make_loader(), golden.make_loader(), tokens=1e9, resume=True)
        assert trainer.fit(golden.make_loader(), golden.make_loader(), steps=steps, resume=True)[-1]["step"] == steps


def test_the_total_reaches_the_loggers_beside_a_log_of_that_name(tmp_path):
    def step(model, batch):
        return abreast.Output(masked_loss(model, batch), weight=(batch[1] != 0).sum(), logs={"tokens": 0.5})

    # The first rows are written with no such column.
    trainer_for(loss_of, run_dir=tmp_path, callbacks=[CSVLogger()]).fit(make_loader(), steps=1)
    trainer_for(step, run_dir=tmp_path, callbacks=[CSVLogger()]).fit(make_loader(), steps=2, resume=True)
    with (tmp_path / "metrics.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["kind"] == "step"]
    assert [(row["tokens"], row["total/tokens"]) for row in rows] == [("", ""), ("0.5", f"{8.0 + WEIGHTS[1]}")]
    sent = scalars(read_log(tmp_path / "log.jsonl", "step")[-1])
    assert (sent["step/tokens"], sent["total/tokens"]) == (0.5, 8 + WEIGHTS[1])
