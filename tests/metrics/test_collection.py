"""Many metrics over many ranks: ours, functions and torchmetrics."""

import functools
import gc
import math
import weakref

import numpy as np
import pytest
import torch
from sklearn import metrics as sk

import abreast
from abreast import Output, comm
from abreast.errors import AbreastWarning
from abreast.metrics import AUC, F1, Accuracy, ConfusionMatrix, EpochFunction, Metric, compute_together
from abreast.metrics.collection import MetricCollection
from tests.metrics.splitting import close

SAMPLES = 23
GENERATOR = torch.Generator().manual_seed(0)
SCORES = torch.randn(SAMPLES, 3, generator=GENERATOR, dtype=torch.float64).softmax(1)
TARGET = torch.arange(SAMPLES) * 3 // SAMPLES  # sorted, so that a rank does not see every class
VALUES = SCORES[:, 0] + torch.randn(SAMPLES, generator=GENERATOR, dtype=torch.float64)


def alone():
    return comm.alone(torch.device("cpu"))


def feed(collection, world, preds=SCORES, target=TARGET, rows=range(SAMPLES)):
    """Pieces of 3, dealt to all ranks but the last. Each is first staged wrongly and dropped, as in a skipped step."""
    for number, start in enumerate(rows[::3]):
        piece = slice(start, min(start + 3, rows.stop))
        if number % max(1, world.size - 1) == world.rank:
            collection.stage(Output(None, preds[-3:], target[:3], extra={"id": torch.arange(3)}), (0, 0), 3)
            collection.discard()
            extra = {"id": torch.arange(SAMPLES)[piece], "name": [f"s{i}" for i in range(SAMPLES)[piece]]}
            collection.stage(
                Output(None, preds[piece], target[piece], extra=extra), divmod(start, 6), len(target[piece])
            )
        collection.commit()
    return collection


class Longest(Metric):
    """A user's own metric, which changes its state in place."""

    def reset(self):
        self.most = torch.zeros((), dtype=torch.float64)

    def update(self, preds, target):
        self.most.clamp_(min=preds.max())

    def merge(self, other):
        self.most.clamp_(min=other.most)

    def compute(self):
        return self.most

    def state_dict(self):
        return {"most": self.most}

    def load_state_dict(self, state):
        self.most = state["most"].clone()


def in_order(preds, target, extra):
    same = torch.equal(preds, SCORES) and torch.equal(target, TARGET) and extra["id"].tolist() == list(range(SAMPLES))
    return same and extra["name"] == [f"s{i}" for i in range(SAMPLES)]


def many_metrics():
    return {
        "accuracy": Accuracy(),
        "f1": F1(average=None, names=["cat", "dog", "eel"]),
        "auc": AUC(),
        "confusion": ConfusionMatrix(),
        "log_loss": sk.log_loss,
        "ovo": functools.partial(sk.roc_auc_score, multi_class="ovo"),
        "in_order": in_order,
        "own": Longest(),
    }


def expected_values():
    guess = SCORES.argmax(1)
    return {
        "accuracy": sk.accuracy_score(TARGET, guess),
        **dict(zip(["f1/cat", "f1/dog", "f1/eel"], sk.f1_score(TARGET, guess, average=None), strict=True)),
        "auc": sk.roc_auc_score(TARGET, SCORES, multi_class="ovr"),
        **{f"confusion/{i}/{j}": n for (i, j), n in np.ndenumerate(sk.confusion_matrix(TARGET, guess))},
        "log_loss": sk.log_loss(TARGET, SCORES),
        "ovo": sk.roc_auc_score(TARGET, SCORES, multi_class="ovo"),
        "in_order": 1,
        "own": SCORES.max().item(),
    }


def same_values(expected):
    return pytest.approx(expected, rel=0, abs=1e-9)


def on_each_rank(halfway):
    world = abreast.world()
    collection = feed(MetricCollection(many_metrics()), world)
    resumed = MetricCollection(many_metrics())
    resumed.load_state_dict(halfway, world)
    own = {"accuracy": Accuracy(), "log_loss": EpochFunction(sk.log_loss)}
    for metric in own.values() if world.rank else ():
        metric.update(SCORES[world.rank - 1 :: 2], TARGET[world.rank - 1 :: 2])
    with pytest.raises(ValueError) as bad_label:
        feed(MetricCollection({"top": Accuracy()}), world, target=TARGET.index_fill(0, torch.tensor(4), 9)).compute(
            world
        )
    calls, gather = [], world.all_gather_object
    world.all_gather_object = lambda value: calls.append(1) or gather(value)
    first = collection.compute(world)
    del world.all_gather_object
    return {
        "first": first,
        "exchanges": len(calls),
        "again": collection.compute(world),
        "resumed": feed(resumed, world, rows=range(12, SAMPLES)).compute(world),
        "halfway": feed(MetricCollection(many_metrics()), world, rows=range(12)).state_dict(world),
        "own loop": compute_together(own, world),
        "bad label": str(bad_label.value),
    }


@pytest.fixture(scope="module")
def ranks():
    halfway = feed(MetricCollection(many_metrics()), alone(), rows=range(12)).state_dict(alone())
    return abreast.launch(on_each_rank, halfway, devices=3, timeout=120)


def test_every_rank_gets_the_one_process_values_in_one_exchange(ranks):
    for rank in ranks:
        assert rank["first"] == rank["again"] == ranks[0]["first"] == same_values(expected_values())
        assert {type(value) for value in rank["first"].values()} == {float}
        assert rank["exchanges"] == 1


def test_a_state_resumes_on_another_number_of_ranks(ranks, tmp_path):
    assert [rank["resumed"] for rank in ranks] == [same_values(expected_values())] * 3
    torch.save(ranks[2]["halfway"], tmp_path / "state")
    collection = MetricCollection(many_metrics())
    collection.load_state_dict(torch.load(tmp_path / "state", weights_only=True), alone())
    assert feed(collection, alone(), rows=range(12, SAMPLES)).compute(alone()) == same_values(expected_values())


def test_metrics_of_ones_own_loop_are_computed_together(ranks):
    expected = {name: expected_values()[name] for name in ("accuracy", "log_loss")}
    assert [rank["own loop"] for rank in ranks] == [same_values(expected)] * 3


def test_a_bad_label_on_one_rank_is_an_error_on_all(ranks):
    assert all(rank["bad label"].startswith("Metric 'top': Accuracy: target holds the label 9") for rank in ranks)


def test_the_callers_metrics_are_neither_used_nor_changed():
    mine = Accuracy()
    mine.update(SCORES[:1], SCORES[:1].argmax(1))
    collection = feed(MetricCollection({"accuracy": mine}), alone())
    assert collection.compute(alone()) == {"accuracy": expected_values()["accuracy"]}
    assert mine.compute() == 1
    collection.reset()
    assert collection.compute(alone()) == {}


def test_staged_logits_are_not_kept_alive():
    collection = MetricCollection({"accuracy": Accuracy(), "f1": F1(), "auc": AUC(), "log_loss": sk.log_loss})
    for _ in range(2):
        logits = SCORES.clone()
        storage = weakref.ref(logits.untyped_storage())
        collection.stage(Output(None, logits, TARGET), (0, 0))
        del logits
        gc.collect()
        assert storage() is None


def test_a_step_without_preds_is_reported():
    collection = MetricCollection({"top1": Accuracy()})
    collection.stage(Output(torch.zeros(())), (0, 0))
    collection.commit()
    with pytest.warns(AbreastWarning, match=r"\(top1\) get nothing"):
        assert collection.compute(alone()) == {}


def test_a_metric_added_before_a_resume_starts_empty_with_a_warning():
    state = feed(MetricCollection({"a": Accuracy(), "b": AUC()}), alone(), rows=range(12)).state_dict(alone())
    collection = MetricCollection({"a": Accuracy(), "b": Accuracy()})
    with pytest.warns(AbreastWarning, match="no state for the metric 'b'"):
        collection.load_state_dict(state, alone())
    right = (SCORES.argmax(1) == TARGET).double()
    values = feed(collection, alone(), rows=range(12, SAMPLES)).compute(alone())
    assert list(values.values()) == close([right.mean(), right[12:].mean()])


def test_results_are_reported_under_sub_names():
    several = {"m": lambda p, t: {"a": 1, "b": np.array([2, 3]), "c": {"d": torch.tensor(math.inf)}, "e": None}}
    assert feed(MetricCollection(several), alone()).compute(alone()) == {
        "m/a": 1,
        "m/b/0": 2,
        "m/b/1": 3,
        "m/c/d": math.inf,
    }


def test_a_function_gets_nested_values_lists_of_samples_and_no_half_precision():
    seen = []
    collection = MetricCollection({"m": lambda preds, target, extra=None: seen.append((preds, target, extra)) or 0})
    for offset, size in [(1, 1), (0, 1)]:
        preds = {
            "score": torch.full((size,), offset, dtype=torch.bfloat16),
            "pair": (torch.ones(size), torch.ones(size)),
        }
        collection.stage(Output(None, preds, [torch.zeros(3, 4)], extra=torch.tensor(offset)), (0, offset), size)
    collection.commit()
    collection.compute(alone())
    ((preds, target, extra),) = seen
    assert preds["score"].numpy().tolist() == extra.tolist() == [0, 1]
    assert [part.shape for part in preds["pair"]] == [(2,), (2,)]
    assert [boxes.shape for boxes in target] == [(3, 4), (3, 4)]


@pytest.mark.parametrize(
    ("metrics", "message"),
    [
        ([Accuracy()], "must be a dict"),
        ({"a": Accuracy}, r"'a': Accuracy is a class. Pass an instance: Accuracy\(\)"),
        ({"a": "accuracy"}, "'a': 'accuracy' is not an abreast.metrics.Metric"),
        ({"a": lambda preds: 0}, r"'a': A metric function takes \(preds, target\)"),
        ({"loss": Accuracy()}, "'loss' is taken"),
        ({3: Accuracy()}, "name must be a string"),
    ],
)
def test_what_is_no_metric_is_refused_at_once(metrics, message):
    with pytest.raises((TypeError, ValueError), match=message):
        MetricCollection(metrics)


@pytest.mark.parametrize(
    ("metrics", "kind", "message"),
    [
        ({"a": lambda p, t: "good"}, TypeError, "'a': a is a str"),
        ({"a": lambda p, t: None}, TypeError, "'a': a is a NoneType"),
        ({"a": lambda p, t: 1 / 0}, ZeroDivisionError, "'a': division by zero"),
        ({"a": lambda p, t: [1], "a/0": Accuracy()}, ValueError, "both be reported as 'a/0'"),
    ],
)
def test_a_failing_metric_is_named(metrics, kind, message):
    with pytest.raises(kind, match=message):
        feed(MetricCollection(metrics), alone()).compute(alone())
