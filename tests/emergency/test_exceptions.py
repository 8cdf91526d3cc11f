"""A rank raises. All ranks still live then, so the saved step is exact in the training metrics too."""

import math

import pytest
import torch

import abreast
from abreast.callbacks import Callback, Checkpoint
from abreast.errors import NonFiniteError
from tests.checkpoint.runs import assert_same_run, rich_run
from tests.emergency.faults import Faults, fail, quietly, saved_steps, saved_weights
from tests.emergency.test_deaths import NEVER, TWO, reporting
from tests.launcher.jobs import make_trainer, plain_weights
from tests.reference import assert_same_weights, loss_of, make_loader, make_model, plain_loop


def test_each_failed_call_goes_on_from_the_last_finished_step(tmp_path):
    plan = [
        ("forward", 1, 0),
        ("backward", 2, 1),
        ("validation", 3, None),
        ("forward", 6, None),
        ("on_epoch_start", 8, 1),
    ]
    faults, run_dir = Faults(tmp_path, plan, fail), tmp_path / "run"

    def fail_and_resume():
        for _, step, _ in plan:
            with pytest.raises(ZeroDivisionError, match=f"Step {step} is saved in {run_dir}"):
                rich_run(run_dir, NEVER, faults, step=reporting(faults), devices=TWO)
        return rich_run(run_dir, NEVER)

    actual, warned = quietly(fail_and_resume)
    assert_same_run(actual, rich_run(None), 1e-9)
    assert not warned


class HalfWay(torch.optim.SGD):
    """Raises in its fourth step, when it has updated one parameter."""

    steps, ranks = 0, (0, 1)

    def step(self):
        self.steps += 1
        if self.steps == 4 and abreast.world().rank in self.ranks:
            self.param_groups[0]["params"][0].data.add_(1)
            fail()
        super().step()


@pytest.mark.parametrize(("ranks", "saved"), [((0,), 4), ((0, 1), 2)])
def test_a_half_applied_update_is_never_saved(tmp_path, ranks, saved):
    model = make_model()
    optimizer = HalfWay(model.parameters(), lr=0.1, momentum=0.9)
    optimizer.ranks = ranks
    options = {"devices": TWO, "run_dir": tmp_path, "callbacks": [Checkpoint(2 if saved == 2 else 99)]}
    reason = "while the weights were being updated. " * (saved == 2)
    with pytest.raises(ZeroDivisionError, match=f"{reason}Step {saved} is saved"):
        abreast.Trainer(model, optimizer, loss_of, progress=False, **options).fit(make_loader(), epochs=3)
    assert_same_weights(saved_weights(tmp_path), plain_weights(saved))


@pytest.mark.parametrize("wrap", [lambda p: abreast.optim.SAM(torch.optim.SGD(p, 0.1)), torch.optim.LBFGS])
def test_a_failure_in_a_repeated_pass_leaves_the_weights_of_before_it(tmp_path, wrap):
    def fit(step, steps, **options):
        model = make_model()
        trainer = abreast.Trainer(model, wrap(model.parameters()), step, progress=False, **options)
        trainer.fit(make_loader(), steps=steps)
        return model

    def failing(model, batch):
        passes.append(abreast.position().step)
        return fail() if passes.count(1) == 2 and abreast.world().rank else loss_of(model, batch)

    passes = []
    with pytest.raises(ZeroDivisionError, match="Step 1 is saved"):
        fit(failing, 3, devices=TWO, run_dir=tmp_path)
    assert_same_weights(saved_weights(tmp_path), fit(loss_of, 1, devices="cpu", micro_batch_size=4))


class Clamp(Callback):
    def on_step_end(self, run):
        run.world.barrier()
        run.model[0].weight.data.clamp_(-0.3, 0.3)


def test_a_step_whose_last_hook_is_cut_short_is_saved_only_if_that_hook_changes_nothing(tmp_path):
    faults = Faults(tmp_path, [("on_step_end", 3, 1), ("on_step_end", 4, None)], fail)
    with pytest.raises(ZeroDivisionError, match="could not be saved: the failure came in on_step_end"):
        make_trainer(devices=TWO, run_dir=tmp_path / "a", callbacks=[faults, Clamp()]).fit(make_loader())
    assert not saved_steps(tmp_path / "a")
    with pytest.raises(ZeroDivisionError, match="Step 4 is saved"):
        make_trainer(devices=TWO, run_dir=tmp_path / "b", callbacks=[faults]).fit(make_loader())
    trainer = make_trainer(run_dir=tmp_path / "b")
    with pytest.warns(abreast.errors.AbreastWarning, match="on_step_end at step 4, which is not called again"):
        trainer.fit(make_loader(), epochs=3, resume=True)
    assert_same_weights(trainer.model, plain_weights())


def test_a_run_that_diverges_keeps_its_earlier_checkpoint(tmp_path):
    def step(model, batch):
        return loss_of(model, batch) * (math.nan if abreast.position().step > 2 else 1)

    trainer = make_trainer(step, devices=TWO, run_dir=tmp_path, callbacks=[Checkpoint(3, keep=1)], max_skips=1)
    with pytest.raises(NonFiniteError):
        quietly(trainer.fit, make_loader())
    assert saved_steps(tmp_path) == [3]


@pytest.mark.parametrize("options", [{"strategy": "dp"}, {"strategy": "torch-ddp"}, {"execution": "no-read"}], ids=str)
def test_other_ways_to_train(tmp_path, options):
    def step(model, batch):
        return fail() if (abreast.position().step, abreast.world().rank) == (7, 0) else loss_of(model, batch)

    def build(**options):
        model = make_model()
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

    model, optimizer, scheduler = build()
    shared = {"run_dir": tmp_path, "progress": False}
    with pytest.raises(ZeroDivisionError, match="Step 7 is saved"):
        abreast.Trainer(model, optimizer, step, scheduler=scheduler, devices=TWO, **shared, **options).fit(
            make_loader(), epochs=2
        )
    model, optimizer, scheduler = build()
    abreast.Trainer(model, optimizer, loss_of, scheduler=scheduler, **shared).fit(make_loader(), epochs=2, resume=True)
    expected, optimizer, scheduler = build()
    plain_loop(expected, optimizer, make_loader(), 2, scheduler=scheduler)
    assert_same_weights(model, expected)


def halve_momentum(run):
    for state in run.engine.optimizers[""].state.values():
        state["momentum_buffer"].data.mul_(0.5)


def forget_momentum(run):
    run.engine.optimizers[""].state.clear()


def shrink(run):
    run.model[0].weight.data.mul_(0.9)


def negate(run):
    run.model[0].weight.data.neg_()


@pytest.mark.parametrize(
    ("event", "meddle", "steps", "saved"),
    [
        ("on_epoch_start", halve_momentum, [5], 3),
        ("on_step_start", forget_momentum, [5], 3),
        ("on_step_start", shrink, [5], 3),  # too late to be learned, and torch does not count the write
        ("on_step_start", negate, [5], 3),  # a plain sum of the bits stays the same
        ("on_gradients", shrink, range(10), 5),
    ],
)
def test_what_a_hook_wrote_for_the_unfinished_step_is_never_done_twice(tmp_path, event, meddle, steps, saved):
    def fit(*callbacks, **options):
        meddler = Callback()
        setattr(meddler, event, lambda run, *_: run.step in steps and meddle(run))
        trainer = make_trainer(callbacks=[meddler, *callbacks], **options)
        trainer.fit(make_loader(), epochs=2, resume="run_dir" in options)
        return trainer.model

    options = {"run_dir": tmp_path / "run"}
    with pytest.raises(ZeroDivisionError, match=f"Step {saved} is saved"):
        fit(Checkpoint(every=3), Faults(tmp_path, [("on_gradients", 5, None)], fail), devices=TWO, **options)
    assert_same_weights(fit(**options), fit())
