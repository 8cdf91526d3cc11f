"""Metrics through the Trainer equal scikit-learn's on a plain loop's predictions, at 1 to 3 processes."""

import pytest
import torch
import torch.nn.functional as F
from sklearn import metrics as sk

import abreast
from abreast.metrics import AUC, F1, Accuracy, ConfusionMatrix
from tests.reference import make_loader, make_model, make_sgd

TRAIN, VALIDATION = {"samples": 25, "batch_size": 8}, {"samples": 13, "batch_size": 6}  # last batches of 1


def step(model, batch):
    x, y = batch
    logits = model(x)
    return abreast.Output(F.cross_entropy(logits, y), preds=logits, target=y, extra=x[:, 0])


def trend(preds, target, extra):
    """Changes with the order of the samples."""
    return (torch.arange(len(target)) * (preds[:, 0] + target + extra)).mean()


def trainer_for(**options):
    model = make_model()
    metrics = {"accuracy": Accuracy(), "f1": F1(), "auc": AUC(logits=True), "trend": trend}
    metrics["confusion"] = ConfusionMatrix(names=["a", "b", "c"])
    return abreast.Trainer(model, make_sgd(model), step, metrics=metrics, progress=False, timeout=120, **options)


def by_sklearn(outputs, prefix=""):
    logits, target, extra = (
        torch.cat([getattr(o, key) for o in outputs]).detach() for key in ("preds", "target", "extra")
    )
    values = {
        "accuracy": sk.accuracy_score(target, logits.argmax(1)),
        "f1": sk.f1_score(target, logits.argmax(1), average="macro"),
        "auc": sk.roc_auc_score(target, logits.softmax(1), multi_class="ovr"),
        "trend": trend(logits, target, extra).item(),
        "confusion/a/c": sk.confusion_matrix(target, logits.argmax(1))[0, 2],
    }
    return {prefix + name: value for name, value in values.items()}


@pytest.fixture(scope="module")
def expected():
    model, rows = make_model(), []
    optimizer = make_sgd(model)
    for _ in range(2):
        outputs = []
        for batch in make_loader(**TRAIN):
            outputs.append(step(model, batch))
            optimizer.zero_grad()
            outputs[-1].loss.backward()
            optimizer.step()
        rows.append(by_sklearn(outputs) | by_sklearn([step(model, b) for b in make_loader(**VALIDATION)], "val_"))
    return rows


def assert_same(history, expected):
    for row, values in zip(history, expected, strict=True):
        assert {name: row[name] for name in values} == pytest.approx(values, rel=0, abs=1e-9)


@pytest.mark.parametrize(("devices", "micro_batch_size"), [(1, None), (1, 3), (2, 1), (3, None)])
def test_training_and_validation_metrics(devices, micro_batch_size, expected):
    trainer = trainer_for(devices=devices, micro_batch_size=micro_batch_size)
    assert_same(trainer.fit(make_loader(**TRAIN), make_loader(**VALIDATION), epochs=2), expected)


def test_training_metrics_survive_a_resume_within_the_epoch_on_other_processes(tmp_path, expected):
    loaders = make_loader(**TRAIN), make_loader(**VALIDATION)
    trainer_for(devices=3, run_dir=tmp_path).fit(*loaders, steps=2)
    history = trainer_for(devices=2, run_dir=tmp_path).fit(*loaders, epochs=2, resume=True)
    assert_same([row for row in history if row["step"] > 2], expected)


def test_a_skipped_step_adds_nothing():
    def failing_once(model, batch):
        output = step(model, batch)
        if abreast.position().step == 1:
            return abreast.Output(output.loss * torch.nan, output.preds * torch.nan, output.target)
        return output

    model = make_model()
    metrics = {"seen": abreast.metrics.Support(average="micro")}
    trainer = abreast.Trainer(model, make_sgd(model), failing_once, metrics=metrics, progress=False)
    assert trainer.fit(make_loader(**TRAIN))[-1]["seen"] == 25 - 8


def test_a_bad_label_on_one_rank_reaches_the_caller():
    def mislabelled(model, batch):
        return abreast.Output(None, preds=model(batch[0]), target=batch[1] + 7 * abreast.world().rank)

    trainer = abreast.Trainer(make_model(), step=mislabelled, metrics={"top1": Accuracy()}, devices=2, timeout=120)
    with pytest.raises(ValueError, match="Metric 'top1': Accuracy: target holds the label 9"):
        trainer.evaluate(make_loader(**TRAIN))
