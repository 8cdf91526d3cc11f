"""The hand-back is all or nothing, is rehearsed, and never loses the training."""

import re

import pytest
import torch
from torch import nn

from abreast.callbacks import Callback, EarlyStopping
from abreast.errors import SetupError, WorkerError
from tests.handback.test_objects import trainer_for
from tests.reference import assert_same_weights, make_loader, make_model, make_sgd, plain_loop


def reference(epochs):
    model = make_model()
    plain_loop(model, make_sgd(model), make_loader(), epochs)
    return model


class Sum(Callback):
    """It loads in place, and fails once it has something to load."""

    def __init__(self, fails_from=None):
        self.total, self.steps, self.fails_from = torch.zeros(2), [], fails_from

    def on_step_end(self, run):
        self.total += 1
        self.steps.append(run.step)

    def state_dict(self):
        return {"total": self.total, "steps": list(self.steps) or [0]}

    def load_state_dict(self, state):
        self.total.copy_(state["total"])
        self.steps[:] = state["steps"]
        if self.fails_from is not None and state["total"][0] >= self.fails_from:
            raise KeyError("typo")


def test_a_failed_hand_back_changes_nothing_and_a_resume_uses_the_checkpoint(tmp_path):
    model, good, bad, stopping = make_model(), Sum(), Sum(fails_from=6), EarlyStopping()
    trainer = trainer_for(model, callbacks=[stopping, good, bad], run_dir=tmp_path)
    trainer.fit(make_loader())
    with pytest.raises(KeyError, match=r"as they were before the call.*resume=True"):
        trainer.fit(make_loader(), epochs=2)
    assert_same_weights(model, reference(1))
    assert (trainer.history["step"], stopping.best_step) == ([5], 5)
    assert [(each.total[0], each.steps) for each in (good, bad)] == [(5, [1, 2, 3, 4, 5])] * 2
    bad.fails_from = None
    assert trainer.fit(make_loader(), epochs=3, resume=True)["step"] == [5, 10, 15]
    assert_same_weights(model, reference(3))


class Fussy(nn.Identity):
    """The layer before it has been overwritten when it fails."""

    steps = 0

    def get_extra_state(self):
        return self.steps

    def set_extra_state(self, steps):
        if steps:
            raise ValueError("not today")


class Late(Callback):
    held = 0

    def on_fit_end(self, run):
        run.model[1].steps = 1
        self.held = (number for number in range(3))


class LateAndStateful(Late):
    def state_dict(self):
        return {"held": self.held}

    def load_state_dict(self, state):
        self.held = state["held"]


@pytest.mark.parametrize(("kind", "cause"), [(Late, "not today"), (LateAndStateful, "generator")])
def test_without_a_run_dir_the_error_names_a_file_with_the_weights(kind, cause, temporary, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(temporary))
    model = make_model(Fussy())
    optimizer = make_sgd(model)
    trainer = trainer_for(model, optimizer=optimizer, callbacks=[kind()])
    with pytest.raises(WorkerError, match=cause) as caught:
        trainer.fit(make_loader())
    assert_same_weights(model, make_model(Fussy()), 0)
    assert (len(trainer.history), len(optimizer.state)) == (0, 0)
    weights = torch.load(re.search(r"\S+weights\.pt", str(caught.value))[0])
    torch.testing.assert_close(weights["0.weight"], reference(1)[0].weight.detach())


class Marking(Callback):
    def __init__(self, folder):
        self.folder = folder

    def on_step_start(self, run):
        (self.folder / str(run.step)).touch()


def test_state_that_cannot_be_loaded_is_refused_before_training(tmp_path):
    bad = Sum(fails_from=0)
    with pytest.raises(SetupError, match="The callback Sum cannot load its own state_dict: KeyError"):
        trainer_for(make_model(), callbacks=[Marking(tmp_path), bad]).fit(make_loader())
    assert bad.steps == [] and list(tmp_path.iterdir()) == []


def test_the_rehearsal_changes_nothing_and_lets_an_unfilled_state_pass():
    class Best(Callback):
        best = None

        def on_epoch_end(self, run):
            self.best = torch.tensor(run.step)

        def state_dict(self):
            return {"best": self.best}

        def load_state_dict(self, state):
            self.best = state["best"].clone()

    trainer_for(make_model(), callbacks=[best := Best(), total := Sum()]).fit(make_loader())
    assert best.best == 5 and total.steps == [1, 2, 3, 4, 5]


def test_state_that_becomes_unsendable_is_found_after_the_first_step(tmp_path, temporary, monkeypatch):
    class Early(LateAndStateful):
        def on_fit_start(self, run):
            self.held = (number for number in range(3))

    monkeypatch.setattr("tempfile.tempdir", str(temporary))
    monkeypatch.setenv("TMPDIR", str(temporary))
    with pytest.raises(SetupError, match=r"Early's state_dict\(\)\['held'\]"):
        trainer_for(make_model(), callbacks=[Marking(tmp_path), Early()]).fit(make_loader())
    assert {path.name for path in tmp_path.iterdir()} <= {"0", "1"}


@pytest.mark.parametrize(
    ("event", "rank", "strategy"), [("on_fit_end", 0, "fsdp"), ("on_fit_end", 1, "ddp"), ("teardown", 0, "ddp")]
)
def test_an_error_after_training_comes_after_the_weights(event, rank, strategy):
    def fail(self, run, *_):
        if run.world.rank == rank:
            raise ZeroDivisionError("in a plot")

    model = make_model()
    trainer = trainer_for(model, callbacks=[type("Plot", (Callback,), {event: fail})()], strategy=strategy)
    with pytest.raises(ZeroDivisionError, match=f"rank {rank} raised"):
        trainer.fit(make_loader())
    assert_same_weights(model, reference(1))
    assert trainer.history["step"] == [5]
