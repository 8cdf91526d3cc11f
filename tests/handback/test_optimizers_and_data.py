"""What optimizers keep beside their state, and what callbacks write into data, is as one device leaves it."""

import itertools
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.optim.swa_utils import AveragedModel
from torch.utils.data import DataLoader, Dataset

from abreast.callbacks import Callback
from tests.handback.test_objects import trainer_for, warnings_of
from tests.reference import assert_same_weights, loss_of, make_data, make_loader, make_model, make_sgd, plain_loop


class Lookahead(torch.optim.SGD):
    def __init__(self, parameters):
        super().__init__(parameters, lr=0.1)
        self.slow, self.steps = [each.detach().clone() for each in self.param_groups[0]["params"]], 0

    @torch.no_grad()
    def step(self):
        super().step()
        self.steps += 1
        for fast, slow in zip(self.param_groups[0]["params"], self.slow, strict=True) if self.steps % 2 == 0 else ():
            fast.copy_(slow.lerp_(fast, 0.5))


def test_an_optimizers_own_lists_and_what_its_hooks_change_come_back():
    make_sgd(make_model())  # from now on SGD's own step calls the hooks too, which it must do in the workers as well

    def train(loop):
        model, calls = make_model(), []
        optimizer, average = Lookahead(model.parameters()), AveragedModel(model)
        optimizer.register_step_post_hook(lambda *_: average.update_parameters(model))
        with register_optimizer_step_post_hook(lambda *_: calls.append(len(calls))):
            loop(model, optimizer)
        return model, average, calls

    def two_calls(model, optimizer):
        trainer = trainer_for(model, optimizer=optimizer)
        for epochs in (1, 2):
            assert warnings_of(trainer.fit, make_loader(), epochs=epochs) == []

    actual, expected = train(two_calls), train(lambda *objects: plain_loop(*objects, make_loader(), 2))
    assert_same_weights(actual[0], expected[0])
    assert_same_weights(actual[1], expected[1])
    assert actual[2] == expected[2] != []


def test_the_list_of_an_optimizer_that_is_built_in_the_workers_is_named():
    trainer = trainer_for(make_model, optimizer=lambda model: Lookahead(model.parameters()))
    (text,) = warnings_of(trainer.fit, make_loader())
    assert text.startswith("optimizer.slow[0], ")


def test_a_callbacks_own_optimizer_and_scheduler_go_on_in_a_second_call():
    def train(devices):
        model, probe = make_model(), make_model()
        optimizer, own = make_sgd(model), torch.optim.Adam(probe.parameters())
        schedulers = [torch.optim.lr_scheduler.StepLR(each, 1, 0.5) for each in (optimizer, own)]

        class Probing(Callback):
            def on_epoch_end(self, run):
                own.zero_grad()
                loss_of(probe, next(iter(make_loader()))).backward()
                own.step()
                for scheduler in schedulers:
                    scheduler.step()

        trainer = trainer_for(model, optimizer=optimizer, callbacks=[Probing()], devices=devices)
        for epochs in (1, 3):
            trainer.fit(make_loader(), epochs=epochs)
        return nn.ModuleList([model, probe])

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("warnings.warn", lambda text, *_, **__: pytest.fail(text))  # as of a step that was not taken
        expected = train(1)
    assert_same_weights(train(2), expected)


class Labels(Dataset):
    """Keeps 100 counts in each of several ways."""

    def __init__(self):
        self.samples = make_data(100)
        pd = pytest.importorskip("pandas")
        self.frame, self.rows = pd.DataFrame({"y": [0.0] * 100}), [{"y": 0} for _ in range(100)]
        self.objects = np.zeros(100, object)
        self.shared = [torch.zeros(size).share_memory_() for size in (100, 100_000)]

    def __len__(self):
        return 100

    def __getitem__(self, index):
        return self.samples[index]

    def relabel(self):
        self.frame.loc[:, "y"] += 1
        self.objects += 1
        for row in self.rows:
            row["y"] += 1
        for tensor in self.shared:
            tensor.data[len(tensor) // 2 - 50 : len(tensor) // 2 + 50] += 1

    def totals(self):
        counts = self.frame.y, self.objects, (row["y"] for row in self.rows)
        return [*map(sum, counts), *(tensor.sum() for tensor in self.shared)]


def test_labels_that_a_callback_changes_through_a_method_come_back_however_they_are_kept():
    class Relabel(Callback):
        def on_epoch_end(self, run):
            data.relabel()

    data = Labels()
    assert warnings_of(trainer_for(make_model(), callbacks=[Relabel()]).fit, DataLoader(data, 50), epochs=2) == []
    assert data.totals() == [200] * 5


def test_an_iterator_that_cannot_be_moved_on_in_place_is_named():
    class Cycling(Callback):
        def on_step_start(self, run):
            next(rates)

    rates = itertools.cycle([0.1, 0.2, 0.3])
    if not hasattr(rates, "__setstate__"):
        pytest.skip("from Python 3.14 on it cannot be sent")
    (text,) = warnings_of(trainer_for(make_model(), callbacks=[Cycling()]).fit, make_loader(), steps=2)
    assert text.startswith("rates changed in the workers but cannot be brought back")


class Shadow(nn.Module):
    """pickle can neither make it nor send its references."""

    def __new__(cls, model):
        return super().__new__(cls)

    def __init__(self, model):
        super().__init__()
        self.sources, self.total = [weakref.ref(each) for each in model.parameters()], 0.0

    def update(self):
        self.total += sum(source().sum().item() for source in self.sources)


class Forgetful(torch.optim.SGD):
    def __getstate__(self):
        return {"state": self.state, "param_groups": self.param_groups}


def test_helpers_that_pickle_cannot_rebuild_train_as_on_one_device():
    def train(devices):
        model, callback = make_model(), Callback()
        shadow = Shadow(model)
        callback.on_step_end = lambda run: shadow.update()
        trainer = trainer_for(
            model, optimizer=Forgetful(model.parameters(), 0.1), callbacks=[callback], devices=devices
        )
        assert warnings_of(trainer.fit, make_loader()) == []
        return shadow.total

    assert train(2) == pytest.approx(train(1), abs=1e-9)
