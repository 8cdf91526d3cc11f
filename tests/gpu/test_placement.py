"""State that comes from the CPU, from a checkpoint or from workers meets the device that it is used on."""

import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import f1_score
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import abreast
from abreast import metrics
from tests.reference import make_sgd, plain_loop
from tests.support.accelerator import ACCELERATOR, TOLERANCE, assert_same_weights, make_loader, make_model, trainer_on

on_one_device = pytest.mark.gpu
on_two_cards = pytest.mark.gpu(count=2)


def step_with_preds(model, batch):
    logits = model(batch[0])
    return abreast.Output(F.cross_entropy(logits, batch[1]), preds=logits, target=batch[1])


@pytest.mark.parametrize(
    ("first", "second"),
    [
        pytest.param("cpu", 1, marks=on_one_device),
        pytest.param(1, "cpu", marks=on_one_device),
        pytest.param(2, 2, marks=on_two_cards),
    ],
)
def test_an_average_goes_on_in_a_second_fit(first, second):
    model, expected, average = make_model(), make_model(), abreast.optim.EMA(0.9)
    optimizer, its_optimizer = make_sgd(model), make_sgd(expected)
    for devices in (first, second):
        trainer_on(devices, model, optimizer, average=average).fit(make_loader(), make_loader())
    averaged = AveragedModel(expected, multi_avg_fn=get_ema_multi_avg_fn(0.9))
    for batch in [*make_loader()] * 2:
        plain_loop(expected, its_optimizer, [batch])
        averaged.update_parameters(expected)
    assert_same_weights(average.weights(), averaged.module)


class Sums(metrics.Metric):
    """Keeps one sum where the predictions are, and one on the CPU."""

    def __init__(self, start):
        self.start = start
        self.reset()

    def reset(self):
        self.preds, self.targets = self.start(), torch.zeros(1, device="cpu")

    def update(self, preds, target):
        self.preds, self.targets = self.preds + preds.sum(0), self.targets + target.sum().cpu()

    def merge(self, other):
        self.preds, self.targets = self.preds + other.preds, self.targets + other.targets

    def compute(self):
        return self.state_dict()

    def state_dict(self):
        return {"preds": self.preds, "targets": self.targets}

    def load_state_dict(self, state):
        self.preds, self.targets = state["preds"], state["targets"]


@pytest.mark.parametrize("pause", ["resume", "second fit"])
@pytest.mark.parametrize("starts", ["as a number", "on the device"])
def test_a_users_metric_goes_on_in_the_middle_of_an_epoch(device, starts, pause, tmp_path):
    def build():
        model = make_model()
        sums = Sums(int if starts == "as a number" else lambda: torch.zeros(3, device=device))
        return trainer_on(device, model, make_sgd(model), step_with_preds, metrics={"sum": sums}, run_dir=tmp_path)

    trainer = build()
    trainer.fit(make_loader(), steps=2)
    (row,) = (build() if pause == "resume" else trainer).fit(make_loader(), epochs=1, resume=True)
    expected, total = make_model(), 0
    optimizer = make_sgd(expected)
    for batch in make_loader():
        total += expected(batch[0]).detach().sum(0)
        plain_loop(expected, optimizer, [batch])
    assert [row[f"sum/preds/{index}"] for index in range(3)] == pytest.approx(total.tolist(), abs=TOLERANCE)
    assert row["sum/targets/0"] == make_loader().dataset.tensors[1].sum()


def every_metric():
    names = ["Accuracy", "F1", "Precision", "Recall", "Support", "ConfusionMatrix", "AUC", "AveragePrecision", "IoU"]
    return {name: getattr(metrics, name)() for name in names} | {
        "binned": metrics.BinnedAUC(logits=True),
        "weighted": metrics.Dice(class_weights=[1, 2, 3]),
        "own score": metrics.ClassScore(lambda tp, fp, fn: tp / (tp + fp + torch.ones(3))),
        "function": lambda preds, target: (preds.argmax(1) - target + torch.zeros(len(target))).abs().mean(),
    }


def test_every_metric_works_with_the_accelerator_as_the_default_device(device, tmp_path):
    def run(devices, run_dir):
        for steps in (3, 5):
            options = {"metrics": every_metric(), "run_dir": run_dir}
            trainer = trainer_on(devices, model, make_sgd(model), step_with_preds, **options)
            history = trainer.fit(shuffled, loader, steps=steps, resume=True)
        return history[-1], trainer.predict(loader)

    model, loader, shuffled = make_model(), make_loader(), make_loader(shuffle=True)
    expected, _ = run("cpu", tmp_path / "cpu")
    model = make_model()
    with torch.device(device):
        row, preds = run(device, tmp_path / "device")
    assert row == pytest.approx(expected, abs=TOLERANCE)
    assert row["val_F1"] == pytest.approx(f1_score(loader.dataset.tensors[1], preds.argmax(1), average="macro"))


@pytest.mark.parametrize(
    ("devices", "strategy", "starts", "ends"),
    [
        pytest.param(1, "ddp", "cpu", str(ACCELERATOR), marks=on_one_device),
        pytest.param(1, "fsdp", "cpu", "cpu", marks=pytest.mark.gpu(kind="cuda")),
        pytest.param(2, "dp", "cpu", "cuda:0", marks=on_two_cards),
        pytest.param(2, "ddp", "cpu", "cpu", marks=on_two_cards),
        pytest.param(2, "ddp", "cuda:1", "cuda:1", marks=on_two_cards),
    ],
)
def test_where_the_model_is_after_fit(devices, strategy, starts, ends):
    model, expected = make_model().to(starts), make_model()
    optimizer = make_sgd(model)
    trainer_on(devices, model, optimizer, strategy=strategy).fit(make_loader())
    plain_loop(expected, make_sgd(expected), make_loader())
    assert_same_weights(model, expected)
    momenta = [state["momentum_buffer"] for state in optimizer.state.values()]
    assert {str(tensor.device) for tensor in (*model.parameters(), *momenta)} == {ends}
