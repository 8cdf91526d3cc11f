"""Values of one name that come from several places are kept apart."""

import pytest
import torch

import abreast
from tests.reference import assert_same_weights, loss_of, make_loader, make_model, make_sgd
from tests.support.training import Records, fit


def logging(**logs):
    return lambda model, batch: abreast.Output(loss_of(model, batch), logs=logs)


def two_optimizers(model):
    return {"a": make_sgd(model[0]), "b": make_sgd(model[2])}


def test_a_name_that_two_steps_log_gets_each_steps_name_also_across_a_resume(tmp_path):
    steps, records = {"a": logging(score=1, own=5), "b": logging(score=3, **{"a/loss": 7})}, Records()
    options = {"every": {"b": 3}, "callbacks": [records], "run_dir": tmp_path, "progress": False}
    for total in (2, 3, 5):
        model = make_model()
        trainer = abreast.Trainer(model, two_optimizers(model), steps, **options)
        row = trainer.fit(make_loader(), make_loader(), steps=total, resume=True)[-1]
    assert records.column("score") == [1, 1, None, None, None]
    assert records.column("a/score") == [None, None, 1, 1, 1]
    assert records.column("b/score") == [None, None, 3, None, None]
    for prefix in ("", "val_"):
        assert [row[prefix + name] for name in ("a/score", "b/score", "own", "a/loss (logged)")] == [1, 3, 5, 7]
        assert prefix + "score" not in row
    assert row["val_a/loss"] == pytest.approx(loss_of(model, make_loader().dataset.tensors).item(), abs=1e-12)


@pytest.mark.parametrize("execution", ["eager", "no-read"])
def test_a_log_with_the_name_of_one_of_ours_replaces_nothing(execution):
    def run(step):
        records, precision = Records(), abreast.Precision(loss_scale=4)
        options = {"clip": 1.0, "precision": precision, "execution": execution, "callbacks": [records]}
        return records, fit(make_model(), step=step, val=make_loader(), epochs=1, **options).history[-1]

    logs = {"lr": 7, "grad_norm": 8, "loss_scale": 9}
    (records, row), (plain, its_row) = run(logging(**logs, val_loss=6)), run(loss_of)
    for name, value in logs.items():
        assert records.column(name) == plain.column(name)
        assert records.column(f"{name} (logged)") == [value] * 5
        assert row[name] == value  # the history has none of ours
    assert (row["val_loss"], row["val_loss (logged)"]) == (its_row["val_loss"], 6)


def counting(calls, weight):
    def step(model, batch):
        calls.append(abreast.position().step)
        return abreast.Output(loss_of(model, batch), weight=weight * len(batch[0]))

    return step


FP16 = {"precision": abreast.Precision("fp16", loss_scale=128), "micro_batch_size": 4}


def test_each_step_has_its_own_estimate_of_the_weight_under_fp16(tmp_path):
    def script(folder, total, calls):
        model = make_model(dtype=torch.float32)
        steps = {"a": counting(calls, 1000), "b": counting(calls, 1)}
        trainer = abreast.Trainer(
            model, two_optimizers(model), steps, run_dir=tmp_path / folder, progress=False, **FP16
        )
        trainer.fit(make_loader(dtype=torch.float32), steps=total, resume=True)
        return model

    script("paused", 2, [])
    resumed = script("paused", 4, calls := [])
    assert calls == [2] * 4 + [3] * 4  # no pass is repeated
    assert_same_weights(resumed, script("unbroken", 4, []), 0)


def test_so_has_each_loss_of_a_hand_written_loop():
    engine, calls = abreast.Engine(make_model(dtype=torch.float32), **FP16), []
    for batch in engine.batches(make_loader(24, dtype=torch.float32)):
        for weight in (1000, 1):
            engine.backward(batch, counting(calls, weight))
    assert (calls.count(1), calls.count(2)) == (4, 4)
