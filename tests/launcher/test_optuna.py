"""A trial that is sent to the ranks acts on the caller's study, as it does with one device."""

import json
import logging
import os
import warnings

import pytest
import torch
from torch.utils.data import DataLoader, Dataset

import abreast
from abreast.callbacks import Callback, Logger
from abreast.errors import AbreastWarning
from tests.reference import loss_of, make_loader, make_model, make_sgd, plain_loop
from tests.support import processes

pytestmark = pytest.mark.backend
RANKS = {"processes": {"devices": 2}, "threads": {"devices": 2, "strategy": "dp"}}
each_kind = pytest.mark.parametrize("ranks", RANKS.values(), ids=RANKS)


@pytest.fixture
def optuna():
    import optuna

    with warnings.catch_warnings():
        warnings.filterwarnings("error", category=UserWarning)  # Optuna warns of a step that is reported twice
        yield optuna


def make_study(optuna, **options):
    sampler, pruner = optuna.samplers.RandomSampler(seed=0), optuna.pruners.MedianPruner(1, n_warmup_steps=2)
    return optuna.create_study(sampler=sampler, pruner=pruner, **options)


def trainer_for(step=loss_of, **options):
    return abreast.Trainer(model := make_model(), make_sgd(model), step, progress=False, **options)


class Prune(Callback):
    def __init__(self, trial, reports=(0, 1), asks=(0, 1)):
        self.trial, self.reports, self.asks = trial, reports, asks

    def on_epoch_end(self, run):
        import optuna

        if run.world.rank in self.reports:
            self.trial.report(torch.tensor(run.logs["loss"], dtype=torch.float64), run.epoch)
            self.trial.set_user_attr("rank", run.world.rank)
        prune = run.world.rank in self.asks and self.trial.should_prune()
        if len(self.asks) > 1:
            assert run.world.all_gather_object(prune) == [prune] * run.world.size
        if prune:
            raise optuna.TrialPruned(f"at epoch {run.epoch}")


def search(optuna, fit, **options):
    """Two trials, of which the second is worse. `fit(trial, build, step)` trains for 3 epochs."""

    def objective(trial):
        def build():
            return make_model(seed=trial.suggest_int("seed", 0, 1000))

        def step(model, batch):
            return loss_of(model, batch) * trial.suggest_float("factor", 0.5, 1) + 100 * trial.number

        return fit(trial, build, step)

    study = make_study(optuna, **options)
    study.optimize(objective, n_trials=2)
    return study


def by_hand(trial, build, step):
    import optuna

    optimizer = make_sgd(model := build())
    for epoch in (1, 2, 3):
        losses = plain_loop(model, optimizer, make_loader(32), loss=step)
        trial.report(mean := sum(losses) / len(losses), epoch)
        if trial.should_prune():
            raise optuna.TrialPruned()
    return mean


def assert_same_trials(study, expected):
    assert [(each.state.name, len(each.intermediate_values)) for each in expected.trials] == [
        ("COMPLETE", 3),
        ("PRUNED", 2),
    ]
    for ours, theirs in zip(study.trials, expected.trials, strict=True):
        assert (ours.state, ours.params) == (theirs.state, theirs.params)
        assert ours.intermediate_values == pytest.approx(theirs.intermediate_values, abs=1e-9, rel=0)


@pytest.mark.parametrize(
    ("ranks", "reports", "asks", "database"),
    [
        (RANKS["processes"], (0, 1), (0, 1), False),
        (RANKS["processes"], (0,), (0, 1), True),
        (RANKS["threads"], (0, 1), (0, 1), False),
        (RANKS["threads"], (0,), (0,), False),
    ],
)
def test_a_search_equals_that_of_a_plain_loop(optuna, ranks, reports, asks, database, tmp_path, capfd, caplog):
    def fit(trial, build, step):
        options = {"callbacks": [Prune(trial, reports, asks)], "run_dir": tmp_path / str(trial.number), **ranks}
        trainer = abreast.Trainer(build, make_sgd, step, progress=False, **options)
        return trainer.fit(make_loader(32), epochs=3)[-1]["loss"]

    logging.getLogger("optuna").addHandler(caplog.handler)
    try:
        study = search(optuna, fit, storage=f"sqlite:///{tmp_path}/study.db" if database else None)
    finally:
        logging.getLogger("optuna").removeHandler(caplog.handler)
    assert_same_trials(study, search(optuna, by_hand))
    assert [each.user_attrs for each in study.trials] == [{"rank": 0}] * 2
    assert "Trial 1 pruned. at epoch 2" in caplog.messages
    assert "Traceback" not in capfd.readouterr().err
    assert [each.name for each in tmp_path.glob("1/checkpoints/step*")] == ["step-00000004"]  # the first epoch's


@each_kind
def test_pruning_in_one_ranks_step_is_no_fault(optuna, ranks, tmp_path):
    def step(model, batch):
        if abreast.position().step == 2 and abreast.world().rank == 1:
            raise optuna.TrialPruned("diverged")
        return loss_of(model, batch)

    restarts = {} if "strategy" in ranks else {"restarts": 1}
    with pytest.raises(optuna.TrialPruned) as caught:
        trainer_for(step, run_dir=tmp_path, **restarts, **ranks).fit(make_loader())
    assert type(caught.value) is optuna.TrialPruned and caught.value.args == ("diverged",)
    assert not hasattr(caught.value, "__notes__") and not list(tmp_path.glob("checkpoints/step*"))


@pytest.mark.parametrize("ranks", [{"devices": 1}, *RANKS.values()], ids=["one", *RANKS])
def test_a_logger_can_prune(optuna, ranks):
    class Reporter(Logger):
        def __init__(self, trial):
            self.trial = trial

        def log(self, record):
            if record["kind"] == "epoch":
                self.trial.report(record["values"]["loss"], record["epoch"] + 1)
                if self.trial.should_prune():
                    raise optuna.TrialPruned()

    def fit(trial, build, step):
        trainer = abreast.Trainer(build, make_sgd, step, callbacks=[Reporter(trial)], progress=False, **ranks)
        return trainer.fit(make_loader(32), epochs=3)[-1]["loss"]

    assert_same_trials(search(optuna, fit), search(optuna, by_hand))


@each_kind
def test_a_study_is_the_callers_and_each_call_is_made_once(optuna, ranks):
    study = make_study(optuna)

    def work():
        trial = study.ask()
        x = trial.suggest_float("x", 0, 1)
        with pytest.raises(ValueError, match="must be non-negative"):
            trial.report(x, -1)
        trial.study.tell(trial, x)
        return isinstance(trial, optuna.Trial), trial.study is study, trial.params, study.best_value, len(study.trials)

    answers = abreast.launch(work, **ranks)
    (trial,) = study.trials
    assert answers == [(True, True, trial.params, trial.value, 1)] * 2


@each_kind
def test_a_callback_stops_the_study_and_ranks_that_disagree_are_warned_of(optuna, ranks):
    class Last(Callback):
        def __init__(self, trial):
            self.trial = trial

        def on_fit_end(self, run):
            self.trial.report(run.world.rank, 0)
            self.trial.study.stop()

    study = make_study(optuna)
    with pytest.warns(AbreastWarning, match="different values"):
        study.optimize(lambda trial: len(trainer_for(callbacks=[Last(trial)], **ranks).fit(make_loader())), n_trials=3)
    assert len(study.trials) == 1


def test_trials_that_run_side_by_side_keep_their_own_values(optuna):
    def objective(trial):
        def step(model, batch):
            return loss_of(model, batch) * 0 + trial.number

        return trainer_for(step, devices=2, callbacks=[Prune(trial)]).fit(make_loader(), epochs=2)[-1]["loss"]

    study = optuna.create_study(pruner=optuna.pruners.NopPruner())
    study.optimize(objective, n_trials=2, n_jobs=2)
    assert [each.intermediate_values for each in study.trials] == [{1: 0, 2: 0}, {1: 1, 2: 1}]


def test_a_restart_repeats_reports_in_silence(optuna, tmp_path):
    class Dies(Prune):
        def on_epoch_end(self, run):
            super().on_epoch_end(run)
            if run.epoch == 2 and run.world.rank == 1 and not (tmp_path / "died").exists():
                (tmp_path / "died").touch()
                os._exit(1)

    study = make_study(optuna)
    trainer = trainer_for(devices=2, callbacks=[Dies(study.ask())], run_dir=tmp_path / "run", restarts=1)
    with pytest.warns(AbreastWarning) as caught:
        history = trainer.fit(make_loader(), epochs=3)
    assert "Restart 1 of 1" in str(caught[0].message) and not any("report" in str(each.message) for each in caught)
    assert study.trials[0].intermediate_values == {row["epoch"] + 1: row["loss"] for row in history}


def test_a_loaders_worker_knows_what_was_suggested_and_is_refused_more(optuna):
    class Scaled(Dataset):
        def __len__(self):
            return 1

        def __getitem__(self, index):
            with pytest.raises(abreast.errors.SetupError, match="Call it in the objective"):
                trial.suggest_float("new", 0, 1)
            return trial.suggest_float("scale", 0, 1) + trial.params["scale"]

    trial = make_study(optuna).ask()
    scale = trial.suggest_float("scale", 0, 1)
    assert abreast.launch(lambda: next(iter(DataLoader(Scaled(), num_workers=1))).item(), devices=2) == [2 * scale] * 2


def test_ranks_that_optimize_by_themselves_share_a_database(optuna, tmp_path):
    study = make_study(optuna, storage=f"sqlite:///{tmp_path}/study.db")
    abreast.launch(lambda: study.optimize(lambda trial: abreast.world().rank, n_trials=1), devices=2)
    assert sorted(each.value for each in study.trials) == [0, 1]


def test_under_torchrun_all_ranks_raise_what_rank_0_has_and_go_on(optuna, tmp_path):
    source = """
        import json, optuna, abreast
        from tests.reference import loss_of, make_loader, make_model, make_sgd

        class Prune(abreast.callbacks.Callback):
            def on_epoch_end(self, run):
                trial.report(run.logs["loss"], run.epoch)
                if trial.should_prune():
                    raise optuna.TrialPruned()

        world, states = abreast.world(), []
        study = optuna.create_study(pruner=optuna.pruners.MedianPruner(1)) if world.is_main else None
        for worse in (0, 100, -100):
            trial = study.ask() if world.is_main else None
            step = lambda model, batch: loss_of(model, batch) + worse
            callbacks = [Prune()] if world.is_main else []
            trainer = abreast.Trainer(model := make_model(), make_sgd(model), step, callbacks=callbacks, progress=False)
            try:
                loss = trainer.fit(make_loader(), epochs=2)[-1]["loss"]
                world.on_main(lambda: study.tell(trial, loss))
                states.append("complete")
            except optuna.TrialPruned:
                world.on_main(lambda: study.tell(trial, state=optuna.trial.TrialState.PRUNED))
                states.append("pruned")
        world.print(json.dumps(world.all_gather_object(states)))
    """
    done = processes.torchrun(processes.write_script(tmp_path, source))
    assert json.loads(done.stdout) == [["complete", "pruned", "complete"]] * 2 and "Traceback" not in done.stderr
