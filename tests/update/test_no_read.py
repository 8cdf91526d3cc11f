"""The modes that accelerators need. On the CPU they run the same code, and its reads are counted."""

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils._python_dispatch import TorchDispatchMode

import abreast
from abreast import optim
from abreast.errors import NonFiniteError, SetupError
from abreast.runtime import Runtime
from abreast.strategies import DDP
from tests.reference import assert_same_weights, loss_of, make_loader, make_model, make_sgd, plain_loop
from tests.support.training import Records, fit
from tests.update.test_weights import token_data, token_loss, token_step

pytestmark = pytest.mark.filterwarnings("ignore:Step")


class Distant(DDP):
    """Treats the CPU as a device whose reads are dear."""

    def setup(self, state, mesh):
        super().setup(state, mesh)
        self.runtime.reads_are_free = False


MODES = pytest.mark.parametrize(
    "mode", [{"execution": "no-read"}, {"strategy": Distant()}], ids=["no-read", "one-read"]
)


def step(model, batch):
    x, y = batch
    here, logits = abreast.position(), model(x)
    loss = nn.functional.cross_entropy(logits, y) * (torch.nan if here.training and here.step in (0, 3, 70) else 1)
    return abreast.Output(loss, logits, y, weight=y.sum() + 1, logs={"x": x.mean()})


@MODES
@pytest.mark.parametrize("layout", [(1, None), (2, 3)])
@pytest.mark.parametrize("build", [make_sgd, lambda model: torch.optim.AdamW(model.parameters(), 0.01)])
def test_the_result_is_the_eager_one_through_skips_schedules_and_a_loss_scale(mode, layout, build):
    def run(**options):
        model, records = make_model(nn.Tanh(), nn.BatchNorm1d(8)), Records()
        optimizer = build(model)
        options |= {"scheduler": lr_scheduler.CosineAnnealingLR(optimizer, 90), "clip": 0.5, "callbacks": [records]}
        options |= {"precision": abreast.Precision("fp64", loss_scale="dynamic")}
        metrics = {"accuracy": abreast.metrics.Accuracy()}
        trainer = fit(
            model, optimizer, step, layout, make_loader(600), make_loader(), steps=80, metrics=metrics, **options
        )
        columns = [records.column(name) for name in ("loss", "x", "lr", "loss_scale")]
        return model, trainer.history, columns, optimizer.param_groups[0]["lr"]

    (model, history, columns, rate), (expected, its_history, its_columns, its_rate) = run(**mode), run()
    assert_same_weights(model, expected)
    assert list(history) == [pytest.approx(row, abs=1e-9) for row in its_history]
    assert columns == [pytest.approx(column, abs=1e-9, nan_ok=True) for column in its_columns]
    assert rate == its_rate


@MODES
@pytest.mark.parametrize("layout", [(1, 1), (3, None)])
def test_a_piece_of_weight_0_is_discarded_although_its_weight_was_not_read(mode, layout):
    def poisoned(model, batch):
        output = token_step(model, batch)
        return abreast.Output(output.loss * output.weight / output.weight, weight=output.weight)

    model, expected = make_model(), make_model()
    plain_loop(expected, make_sgd(expected), token_data(), 2, token_loss)
    fit(model, step=poisoned, layout=layout, data=token_data(), **mode)
    assert_same_weights(model, expected)


class Reads(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += function in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.equal.default)
        return function(*args, **kwargs or {})


@pytest.mark.parametrize(("mode", "reads"), [({"execution": "no-read"}, 0), ({"strategy": Distant()}, 10)])
def test_reads_per_step(mode, reads, monkeypatch):
    model, fetches, fetch = make_model(nn.BatchNorm1d(8)), [], Runtime.fetch
    monkeypatch.setattr(Runtime, "fetch", lambda self, vector: fetches.append(1) or fetch(self, vector))
    engine = abreast.Engine(model, torch.optim.AdamW(model.parameters()), step, micro_batch_size=4, clip=1, **mode)
    batches = engine.batches(make_loader(400))
    for _ in range(5):
        engine.update(next(batches))
    fetches.clear()
    counter = Reads()
    for _ in range(10):
        batch = next(batches)
        with counter:
            result = engine.update(batch)
    assert (len(fetches), counter.count) == (reads, 0)
    assert result.loss > 0


def test_a_resume_is_bit_identical(tmp_path):
    def run(folder, steps):
        model = make_model(nn.Dropout(0.2))
        optimizer = torch.optim.Adam(model.parameters())
        options = {"scheduler": lr_scheduler.StepLR(optimizer, 2), "seed": 0, "progress": False, "run_dir": folder}
        abreast.Trainer(model, optimizer, step, execution="no-read", **options).fit(
            make_loader(), steps=steps, resume=True
        )
        return model

    run(tmp_path / "broken", 3)
    assert_same_weights(run(tmp_path / "broken", 9), run(tmp_path / "whole", 9), 0)


def test_what_the_device_cannot_follow_is_refused():
    model = make_model()
    sgd = make_sgd(model)
    for message, options in {
        "optimizer other than": {"optimizer": optim.SAM(sgd)},
        "cycles the momentum": {"optimizer": sgd, "scheduler": lr_scheduler.OneCycleLR(sgd, 0.1, 10)},
        "one CUDA device": {"execution": "cuda-graph"},
        "none on any rank": {"step": lambda m, batch: m[0](batch[0]).mean(), "layout": (2, None)},
    }.items():
        with pytest.raises(SetupError, match=message):
            fit(model, **{"execution": "no-read", **options})
    with pytest.raises(NonFiniteError, match="Step 3"):
        fit(model, step=lambda m, batch: loss_of(m, batch) * torch.nan, execution="no-read", max_skips=2)


def test_looking_at_a_result_in_the_middle_of_a_step_loses_nothing():
    def run(execution):
        model, results = make_model(), []
        optimizer = make_sgd(model)
        scheduler = lr_scheduler.StepLR(optimizer, 10, 0.5)
        engine = abreast.Engine(model, optimizer, step, scheduler=scheduler, execution=execution)
        for batch in engine.batches(make_loader(800)):  # step 3 is skipped, and over 64 follow the look
            results.append(engine.update(batch, on_gradients=lambda _: engine.step == 4 and results[-1].loss))
        engine.close()
        return model

    assert_same_weights(run("no-read"), run("eager"))


def test_a_good_state_loads_over_queued_steps_that_were_not_finite():
    model = make_model()
    engine = abreast.Engine(
        model, make_sgd(model), lambda m, b: loss_of(m, b) * torch.nan, execution="no-read", max_skips=0
    )
    state = engine.state_dict()
    engine.update(next(engine.batches(make_loader())))
    engine.load_state_dict(state)
    assert engine.step == 0
