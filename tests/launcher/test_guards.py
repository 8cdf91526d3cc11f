"""What docs/moving-over.md says of code that asks `torch.distributed.is_initialized()`."""

import json
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import abreast
from abreast.errors import AbreastWarning
from abreast.strategies import DDP
from tests.reference import assert_same_weights, make_loader, make_model, make_sgd, plain_loop
from tests.support import processes
from tests.support.training import fit


def is_distributed():
    return dist.is_available() and dist.is_initialized()


def world_size():
    return dist.get_world_size() if is_distributed() else 1


def is_first():
    return (dist.get_rank() if is_distributed() else 0) == 0


def total_and_count(model, batch):
    """A sum over the samples that have a label above 0, which stand for a detector's boxes."""
    return (F.cross_entropy(model(batch[0]), batch[1], reduction="none") * (batch[1] > 0)).sum(), (batch[1] > 0).sum()


def guarded(model, batch):
    total, count = total_and_count(model, batch)
    if is_distributed():
        dist.all_reduce(count)
    return total / (count / world_size()).clamp(min=1)


def ported(model, batch):
    total, count = total_and_count(model, batch)
    return abreast.Output(total / count.clamp(min=1), weight=count)


def warned_by(function, *arguments, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", AbreastWarning)
        function(*arguments, **options)
    return [text for each in caught if "is_initialized" in (text := str(each.message))]


def under_each_strategy():
    """The last one's process group stays."""
    found = {}
    for name, strategy in {"ddp": "ddp", "gloo": DDP(transport="torch"), "torch-ddp": "torch-ddp"}.items():
        wrong, right = make_model(), make_model()
        texts = warned_by(fit, wrong, step=guarded, layout=(2, None), strategy=strategy)
        assert not warned_by(fit, right, step=ported, layout=(2, 3), strategy=strategy)
        found[name] = is_distributed(), world_size(), texts, wrong.state_dict(), right.state_dict()
    return found


def test_a_guarded_count_is_wrong_and_warned_of_once_and_a_weight_is_right():
    plain_loop(expected := make_model(), make_sgd(expected), make_loader(), 2, guarded)
    found, others = abreast.launch(under_each_strategy, devices=2)
    assert {name: each[:2] for name, each in found.items()} == {
        "ddp": (False, 1),
        "gloo": (False, 1),
        "torch-ddp": (True, 2),
    }
    for name, (has_group, _, texts, wrong, right) in found.items():
        (text,), says = texts, "only the pieces that run at the same time" if has_group else "the call is skipped"
        assert "`guarded` has a call of all_reduce" in text and says in text and "weight=count" in text
        assert others[name][2] == []
        assert (wrong["0.weight"] - expected[0].weight).abs().max() > 1e-4
        assert_same_weights(right, expected)


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [
        ("dp", [False, 1]),
        pytest.param("fsdp", [True, 2], marks=pytest.mark.backend),
        pytest.param("ddp", [False, 1], marks=pytest.mark.gpu(count=2)),
        pytest.param("fsdp", [True, 2], marks=pytest.mark.gpu(count=2), id="fsdp-gpu"),
    ],
)
def test_what_the_step_is_told(strategy, expected):
    before = dist.is_initialized
    model = make_model(dtype=torch.float32)
    trainer = abreast.Trainer(model, devices=2, strategy=strategy)
    told = trainer.predict([torch.zeros(2, 5)], lambda model, x: torch.tensor([[is_distributed(), world_size()]]))
    assert told.tolist() == [expected] * 2 and dist.is_initialized is before


def test_saving_on_rank_0_is_warned_of_and_harmless_questions_are_not(tmp_path):
    def save_on_first():
        if is_first():
            torch.save(0, tmp_path / f"guarded {abreast.world().rank}")

    def ported_saving():
        abreast.world().all_reduce(torch.tensor(world_size()))
        if abreast.world().is_main:
            torch.save(is_first(), tmp_path / f"ported {abreast.world().rank}")

    quiet, (text,) = abreast.launch(lambda: [warned_by(ported_saving), warned_by(save_on_first)], devices=2)[0]
    assert quiet == [] and "world().is_main" in text
    assert sorted(each.name for each in tmp_path.iterdir()) == ["guarded 0", "guarded 1", "ported 0"]
    assert not warned_by(fit, make_model(), step=guarded)


@pytest.mark.backend
def test_torchmetrics_is_warned_of_only_where_it_would_have_synchronised():
    from torchmetrics import MeanMetric, SumMetric

    def total(**options):
        (metric := SumMetric(**options))(1.0)
        assert metric.compute() == 1

    def step(model, batch):
        return abreast.Output(ported(model, batch).loss, preds=batch[0][:, 0], target=torch.ones(len(batch[0])))

    def work():
        in_trainer = warned_by(fit, make_model(), step=step, layout=(2, None), metrics={"mean": MeanMetric()})
        return in_trainer, warned_by(total, sync_on_compute=False), warned_by(total)

    in_trainer, unsynchronised, (text,) = abreast.launch(work, devices=2)[0]
    assert in_trainer == unsynchronised == [] and "Pass it in `metrics=`" in text


@pytest.mark.backend
def test_under_torchrun_there_is_no_group_until_the_script_makes_one(tmp_path):
    source = """
        import json, abreast, torch.distributed as dist
        from tests.launcher.test_guards import fit, guarded, make_model, warned_by, world_size

        texts = warned_by(fit, make_model(), step=guarded, layout=("auto", None))
        sizes = [world_size()]
        dist.init_process_group("gloo")
        fit(make_model(), layout=("auto", None))
        abreast.world().print(json.dumps([len(texts), *sizes, world_size()]))
    """
    assert json.loads(processes.torchrun(processes.write_script(tmp_path, source)).stdout) == [1, 1, 2]
