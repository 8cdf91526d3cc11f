"""Programs that gave the right result in the first release. If one of these fails, mend the library, never the test."""

import pytest
from torch.optim.lr_scheduler import CosineAnnealingWarmRestarts, LambdaLR

import abreast
from abreast.optim import OnMetric
from tests.reference import assert_same_weights, loss_of, make_loader, make_model, make_sgd, plain_loop

pytestmark = pytest.mark.filterwarnings("ignore:The epoch parameter", "error::abreast.errors.AbreastWarning")
VAL = [tuple(make_loader(9).dataset.tensors)]


def own(step):
    """A scheduler class whose rate follows what `step` returns."""

    class Own:
        def __init__(self, optimizer):
            self.group = optimizer.param_groups[0]

        def state_dict(self):
            return {}

        def load_state_dict(self, state):
            pass

        def follow(self, value):
            self.group["lr"] = 0.1 / (1 + value)

    Own.step = step
    return Own


ON_METRIC = {
    "a name with iter in it": (own(lambda self, criterion: self.follow(criterion)), "val_loss"),
    "a name with epoch in it": (own(lambda self, epoch_result: self.follow(epoch_result)), "val_loss"),
    "one letter": (own(lambda self, t: self.follow(t)), "val_loss"),
    "an option with loss in it": (own(lambda self, x, min_loss=0.5: self.follow(x - min_loss)), "val_loss"),
    "a function of the loss": (lambda optimizer: LambdaLR(optimizer, lambda loss: 1 / (1 + loss)), "val_loss"),
    "torch's told the epoch": (lambda optimizer: CosineAnnealingWarmRestarts(optimizer, 4), "epoch"),
    "timm's form told the epoch": (own(lambda self, epoch, metric=None: self.follow(epoch)), "epoch"),
    "timm's form told the step": (own(lambda self, epoch, metric=None: self.follow(epoch)), "step"),
    "a count of the user's own": (own(lambda self, epoch: self.follow(epoch)), "progress"),
}


@pytest.mark.parametrize("case", ON_METRIC)
def test_on_metric_calls_step_with_the_value_of_its_column(case):
    make, column = ON_METRIC[case]
    scheduler = make(optimizer := make_sgd(expected := make_model()))
    for epoch in range(3):
        plain_loop(expected, optimizer, make_loader(16))
        row = {"epoch": epoch, "step": 2 * epoch + 2, "progress": epoch / 3}
        scheduler.step({**row, "val_loss": loss_of(expected, VAL[0]).item()}[column])

    scheduler = OnMetric(make(optimizer := make_sgd(model := make_model())), column)
    if column == "progress":
        engine = abreast.Engine(model, optimizer, loss_of, scheduler=scheduler, devices="cpu")
        for epoch in range(3):
            for batch in engine.batches(make_loader(16)):
                engine.update(batch)
            engine.observe({"progress": epoch / 3})
    else:
        trainer = abreast.Trainer(model, optimizer, loss_of, scheduler=scheduler, devices="cpu", progress=False)
        trainer.fit(make_loader(16), VAL, epochs=3)
    assert_same_weights(model, expected)
