import math
import os
import signal

import pytest

import abreast
from abreast.callbacks import EarlyStopping
from abreast.errors import AbreastWarning, SetupError
from tests.callbacks.test_checkpointing import after, scripted
from tests.checkpoint.runs import At, crash, trainer_for
from tests.reference import assert_same_weights, make_loader

VALLEY = scripted(3, 1, 2, 2, 2, 0, 1, 1)


def fit(trainer, **options):
    return trainer.fit(make_loader(), make_loader(8), **{"epochs": 8} | options)


@pytest.mark.parametrize(
    ("values", "options", "epochs", "best_step"),
    [
        ([3, 1, 2, 1, 0], {"patience": 2}, 4, 10),
        ([3, 4, 2, 4, 1], {"patience": 2}, 5, 25),
        ([1, 3, 2, 4, 4], {"patience": 1, "mode": "max"}, 3, 10),
        ([9, 8.9, 8.8, 0, 0], {"patience": 2, "min_delta": 0.5}, 3, 15),
        ([9, 8.7, 8.4, 8.1, 7.8], {"patience": 2, "min_delta": 0.5}, 5, 25),
        ([math.nan, math.nan, 1, 1, 1], {"patience": 2}, 2, None),
    ],
)
def test_it_stops_after_patience_values_without_a_gain(values, options, epochs, best_step):
    stopper = EarlyStopping(**options)
    assert len(fit(trainer_for(None, stopper, eval_step=scripted(*values)), epochs=5)) == epochs
    assert stopper.best_step == best_step


def test_it_counts_validations_in_the_middle_of_an_epoch():
    history = fit(trainer_for(None, EarlyStopping(patience=3), eval_step=scripted(1, 1)), validate_every=2)
    assert history["step"] == [2, 4, 5, 6]


def test_the_reason_names_min_delta(capsys):
    trainer_for(None, EarlyStopping(patience=2, min_delta=100), progress=True).fit(make_loader(), epochs=9)
    assert "loss has not improved by more than 100, 2 times in a row" in "".join(capsys.readouterr())


def test_without_validation_it_follows_the_training_loss():
    stopper = EarlyStopping(patience=2, min_delta=100)
    history = trainer_for(None, stopper).fit(make_loader(), epochs=9)
    assert len(history) == 3 and stopper.best == min(history["loss"])


@pytest.mark.parametrize("devices", [1, 2])
def test_it_restores_the_best_weights(devices):
    stopper = EarlyStopping(restore_best=True)
    fit(trainer := trainer_for(None, stopper, eval_step=VALLEY, devices=["cpu"] * devices))
    assert (stopper.best, stopper.best_step, len(trainer.history)) == (1, 10, 5)
    assert_same_weights(trainer.model, after(2))


def test_it_restores_the_average_that_was_measured():
    best, expected = abreast.optim.EMA(0.5), abreast.optim.EMA(0.5)
    fit(trainer_for(None, EarlyStopping(restore_best=True), eval_step=VALLEY, average=best))
    fit(trainer_for(None, average=expected), epochs=2)
    assert_same_weights(best.weights(), expected.weights(), 0)


def test_last_weights_that_are_the_best_stay_though_their_epoch_is_unfinished():
    trainer, plain = trainer_for(None, EarlyStopping(restore_best=True), eval_step=VALLEY), trainer_for(None)
    fit(trainer, steps=7)
    fit(plain, steps=7)
    assert_same_weights(trainer.model, plain.model, 0)


def test_after_ctrl_c_the_model_keeps_its_latest_weights():
    ctrl_c = At(15, lambda _: os.kill(os.getpid(), signal.SIGINT))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background ignores it
    try:
        with pytest.raises(KeyboardInterrupt):
            fit(trainer := trainer_for(None, EarlyStopping(restore_best=True), ctrl_c, eval_step=VALLEY))
    finally:
        signal.signal(signal.SIGINT, previous)
    assert_same_weights(trainer.model, after(3))


def test_its_count_and_weights_survive_a_resume_and_a_stopped_run_stays_stopped(tmp_path):
    def resume(*others, patience=3):
        trainer = trainer_for(tmp_path, EarlyStopping(patience=patience, restore_best=True), *others, eval_step=VALLEY)
        return len(fit(trainer, resume=True)), trainer.model

    with pytest.raises(ZeroDivisionError):
        resume(At(22, crash))
    epochs, model = resume()
    with pytest.warns(AbreastWarning, match="already stopped early"):
        epochs_again, model_again = resume()
    assert epochs == epochs_again == 5
    assert_same_weights(model, after(2))
    assert_same_weights(model_again, after(2))

    assert_same_weights(resume(patience=4)[1], after(6))
    with pytest.warns(AbreastWarning, match="nothing to train"):
        assert_same_weights(resume(patience=4)[1], after(6))


def test_one_callback_serves_a_second_run_afresh():
    stopper = EarlyStopping()
    assert [len(fit(trainer_for(None, stopper, eval_step=VALLEY))) for _ in range(2)] == [5, 5]


def test_a_validation_metric_without_validation_is_an_error():
    with pytest.raises(SetupError, match=r"Unknown metric 'val_loss'.*'loss'"):
        trainer_for(None, EarlyStopping("val_loss")).fit(make_loader(), epochs=3)


@pytest.mark.parametrize(
    "options", [{"patience": 0}, {"min_delta": -1}, {"min_delta": math.nan}, {"metric": "val_auc"}]
)
def test_bad_options_are_refused_at_once(options):
    with pytest.raises(ValueError, match=r"patience|min_delta|mode"):
        EarlyStopping(**options)
