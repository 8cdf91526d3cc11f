"""torchmetrics over a World gives what it gives alone on all the samples."""

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import abreast
from abreast import Output
from abreast.metrics import compute_together
from abreast.metrics.collection import MetricCollection
from tests.metrics.test_collection import SAMPLES, SCORES, TARGET, VALUES, alone, feed

tm = pytest.importorskip("torchmetrics")


def classification():
    kind = tm.classification
    group = tm.MetricCollection([kind.MulticlassPrecision(3), kind.MulticlassRecall(3)], prefix="macro_")
    group.update(SCORES[:5], TARGET[:5])  # a used collection shares states between its members
    return {
        "group": group,
        "kappa": kind.MulticlassCohenKappa(3),
        "auroc": kind.MulticlassAUROC(3),
        "each": tm.ClasswiseWrapper(kind.MulticlassF1Score(3, average=None), labels=["a", "b", "c"], prefix="f1_"),
        "error": 1 - kind.MulticlassAccuracy(3, average="micro"),
    }


def regression():
    return {"pearson": tm.PearsonCorrCoef(), "spearman": tm.SpearmanCorrCoef(), "r2": tm.R2Score()}


CASES = [(classification, SCORES, TARGET), (regression, SCORES[:, 0], VALUES)]


def by_itself(make, preds, target):
    values = {}
    for name, metric in make().items():
        metric.reset()
        metric.update(preds, target)
        result = metric.compute()
        values |= (
            {f"{name}/{k}": float(v) for k, v in result.items()} if isinstance(result, dict) else {name: float(result)}
        )
    return pytest.approx(values, abs=1e-6)  # it computes in float32


def on_each_rank():
    world, found = abreast.world(), []
    for make, preds, target in CASES:
        halfway = feed(MetricCollection(make()), world, preds, target, range(12)).state_dict(world)
        resumed = MetricCollection(make())
        resumed.load_state_dict(halfway, world)
        own = make()
        for metric in own.values():
            metric.reset()
            if world.rank:
                metric.update(preds[world.rank - 1 :: 2], target[world.rank - 1 :: 2])
        whole = feed(MetricCollection(make()), world, preds, target)
        feed(resumed, world, preds, target, range(12, SAMPLES))
        found.append([whole.compute(world), whole.compute(world), resumed.compute(world), compute_together(own, world)])
    return found


def test_each_sample_counts_once_with_an_idle_rank_skipped_steps_and_a_resume():
    for rank in abreast.launch(on_each_rank, devices=3, timeout=120):
        for case, results in zip(CASES, rank, strict=True):
            assert results == [by_itself(*case)] * 4


@pytest.mark.parametrize("case", CASES)
def test_one_process(case):
    make, preds, target = case
    assert feed(MetricCollection(make()), alone(), preds, target).compute(alone()) == by_itself(*case)


def test_aggregators_take_only_preds_and_named_extras_are_passed_on():
    metrics = MetricCollection({"mean": tm.MeanMetric(), "most": tm.MaxMetric(), "map": tm.retrieval.RetrievalMAP()})
    relevant, queries = VALUES > 0, torch.arange(SAMPLES) % 4
    for rows in (slice(9), slice(9, None)):
        metrics.stage(Output(None, SCORES[rows, 0], relevant[rows], extra={"indexes": queries[rows]}), (0, 0))
        metrics.commit()
    expected = [SCORES[:, 0].mean(), SCORES[:, 0].max(), tm.retrieval.RetrievalMAP()(SCORES[:, 0], relevant, queries)]
    assert list(metrics.compute(alone()).values()) == pytest.approx([float(value) for value in expected], abs=1e-6)


def test_attributes_that_update_sets_reach_compute():
    class Scaled(tm.SumMetric):
        def update(self, value):
            super().update(value)
            self.columns, self.given_dtype = value.shape[1], value.dtype

        def compute(self):
            return super().compute().to(self.given_dtype) / self.columns

    assert feed(MetricCollection({"m": Scaled()}), alone()).compute(alone()) == {"m": pytest.approx(SAMPLES / 3)}


def step(model, batch):
    return Output(model(batch[0]).sum(), preds=batch[0], target=batch[1])


def test_through_the_trainer_and_a_checkpoint(tmp_path):
    def fit(devices, **length):
        model = torch.nn.Linear(3, 1).double()
        options = {"metrics": classification(), "run_dir": tmp_path, "progress": False, "timeout": 120}
        trainer = abreast.Trainer(model, torch.optim.SGD(model.parameters()), step, devices=devices, **options)
        return trainer.fit(loader, loader, resume=True, **length)[-1]

    loader = DataLoader(TensorDataset(SCORES, TARGET), batch_size=7)
    names = list(by_itself(*CASES[0]).expected)
    fit(2, steps=2)
    row = fit(3, epochs=1)
    for prefix in ("", "val_"):
        assert {name: row[prefix + name] for name in names} == by_itself(*CASES[0])


def test_threads_go_on_with_a_metric_that_has_been_used():
    model, loader = torch.nn.Linear(3, 1).double(), DataLoader(TensorDataset(SCORES, TARGET), batch_size=7)
    options = {"metrics": classification(), "devices": 2, "strategy": "dp", "progress": False, "timeout": 120}
    trainer = abreast.Trainer(model, torch.optim.SGD(model.parameters()), step, **options)
    trainer.fit(loader, steps=2)
    expected = by_itself(*CASES[0])
    for values in (trainer.fit(loader, epochs=1)[-1], trainer.evaluate(loader)):
        assert {name: values[name] for name in expected.expected} == expected
