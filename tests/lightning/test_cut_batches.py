"""What a step does besides computing its loss happens once for each batch, or the difference is named."""

import functools
import importlib
import sys
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import abreast
from abreast.errors import AbreastWarning, SetupError

pytestmark = [pytest.mark.backend, pytest.mark.usefixtures("no_warnings")]


@pytest.fixture(scope="module")
def cut(modules):
    return importlib.import_module("tests.lightning.cut_modules")


@pytest.fixture(scope="module")
def expected(cut):
    return functools.cache(cut.by_lightning)


@pytest.fixture
def fit(modules):
    def fit(size=3, probes=True, data=None, epochs=1, **members):
        module = type("Odd", (modules.Plain,), members)()
        module.kept = []
        trainer = abreast.from_lightning(module, micro_batch_size=size, progress=False)
        trainer._call.may_probe = probes  # as under "fsdp"
        validation = [data or modules.loader(16, seed=1)] if "validation_step" in members else []
        return module, trainer.fit(modules.loader(16), *validation, epochs=epochs)

    return fit


@pytest.mark.parametrize("size", [None, 3, 1])
@pytest.mark.parametrize("name", ["Scheduling", "Layered", "Keeping", "Scoring", "Noisy"])
def test_side_effects_equal_lightnings(cut, expected, name, size):
    torch.testing.assert_close(cut.by_abreast(name, micro_batch_size=size), expected(name), rtol=0, atol=1e-9)


@pytest.mark.parametrize("name", ["Scheduling", "Layered", "Keeping", "Scoring"])
def test_side_effects_on_three_ranks_equal_lightnings(cut, expected, name):
    found = cut.by_abreast(name, devices=3, strategy="dp", timeout=300)  # threads need not import Lightning again
    torch.testing.assert_close(found, expected(name), rtol=0, atol=1e-9)


def test_a_layers_attributes_are_resumed(cut, expected, tmp_path):
    for epochs in (1, 2):
        module, options = cut.Layered(), {"run_dir": tmp_path, "micro_batch_size": 3, "progress": False}
        abreast.from_lightning(module, **options).fit(*cut.data(), epochs=epochs, resume=True)
    torch.testing.assert_close(module.state_dict(), expected("Layered")[0], rtol=0, atol=1e-9)


def test_a_layers_cache_and_computed_weight_are_left_alone(fit):
    class Table(nn.Module):
        length = 0

        def forward(self, x):
            if len(x) > self.length:
                self.length = len(x)
                self.register_buffer("table", torch.zeros(len(x), 1), persistent=False)
            assert len(self.table) == self.length
            return x + self.table[: len(x)]

    def setup(self, stage):
        self.net = nn.Sequential(Table(), nn.utils.weight_norm(self.net[0]), self.net[2])

    weights = [fit(size, setup=setup, epochs=2)[0].state_dict() for size in (3, None)]
    torch.testing.assert_close(*weights, rtol=0, atol=1e-9)


def test_a_layers_value_that_cannot_be_joined_is_announced(fit):
    def forward(self, x):
        self.net.spread = x.square().mean().sqrt()
        return self.net(x)

    with pytest.warns(AbreastWarning, match=r"self\.net\.spread in training_step cannot be joined"):
        fit(forward=forward)


@pytest.mark.parametrize("size", [3, 4])
def test_a_rate_that_depends_on_the_piece_is_refused(fit, size):
    def training_step(self, batch):
        self.optimizers().param_groups[0]["lr"] = len(batch[0]) / 100
        return self.loss(batch)

    with pytest.raises(SetupError, match="changes the optimizer's settings"):
        fit(size, training_step=training_step)


def test_a_probe_does_not_repeat_a_write_to_trained_weights(fit):
    def training_step(self, batch):
        self.net[0].bias.data.mul_(0.5)
        return self.loss(batch)

    warnings.simplefilter("ignore")
    weights = [fit(4, probes, training_step=training_step)[0].state_dict() for probes in (True, False)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.mark.parametrize("probes, reason", [(True, "the values are random"), (False, "its weights are sharded")])
def test_a_logged_value_that_cannot_be_probed_is_named_once_but_the_loss_is_not(fit, probes, reason):
    def training_step(self, batch):
        loss = self.loss((batch[0] * torch.bernoulli(batch[0].sigmoid()), batch[1]))
        self.log_dict({"train_loss": loss, "total": loss * len(batch[0]), "rate": 0.1})
        return loss

    with pytest.warns(AbreastWarning, match=f"means or sums as 'total', since {reason}") as caught:
        fit(4, probes, training_step=training_step)
    assert len(caught) == 1


def test_a_ratio_that_is_constant_at_first_is_probed_again(fit):
    def validation_step(self, batch):
        chosen = batch[0][:, 0] > 0
        self.log("precision", (batch[1][chosen].sum() / chosen.sum().clamp(min=1)).double())

    def batch(chosen, right):
        return torch.tensor(chosen, dtype=torch.float64)[:, None], torch.tensor(right)

    # In the second, a maximum fits each piece and its parts.
    data = [batch([0] * 6, [0] * 6)] * 4 + [batch([0, 1, 1, 0, 1, 1], [0, 1, 0, 0, 1, 1])]
    with pytest.warns(AbreastWarning, match=r"self.log\('precision'\) in validation_step is not a mean"):
        fit(validation_step=validation_step, data=data)


def test_a_number_of_distinct_values_is_not_taken_for_a_maximum(fit):
    def batch(*pieces):
        return torch.zeros(12, 1), torch.tensor([label for piece in pieces for label in piece])

    # The first part of each piece has no label that the rest lacks, and the first batches' last pieces have them all.
    data = [batch([0, 0, 0, 1, 1, 1], [0, 0, 0, 1, 2, 2])] * 4 + [batch([0, 0, 0, 1, 1, 1], [2, 2, 2, 3, 3, 3])]

    def used(self, batch):
        self.log("used", float(len(batch[1].unique())))

    def highest(self, batch):
        self.log("highest", float(batch[1].max()))

    with pytest.warns(AbreastWarning, match=r"self.log\('used'\) in validation_step is not a mean"):
        fit(6, validation_step=used, data=data)
    assert fit(6, validation_step=highest, data=data)[1]["highest"] == [pytest.approx((4 * 2 + 3) / 5)]


def test_a_loss_that_mixes_samples_is_announced_in_place_of_its_logged_value(fit):
    def training_step(self, batch):
        self.log("train_loss", loss := self.loss((batch[0] + batch[0].flip(0), batch[1])))
        return loss

    with pytest.warns(AbreastWarning, match="gradient and the logged loss differ.*BatchLoss") as caught:
        fit(4, training_step=training_step)
    assert len(caught) == 1


def test_a_kept_value_that_no_rule_fits_is_named_with_its_key(fit):
    def validation_step(self, batch):
        self.kept.append({"rows": batch[0], "loss": self.loss(batch).sqrt()})

    with pytest.raises(SetupError, match=r"self\.kept\[-1\]\['loss'\] is not a mean.*BatchLoss.*micro_batch_size"):
        fit(validation_step=validation_step)


def test_the_last_rows_of_a_batch_are_refused(fit):
    with pytest.raises(SetupError, match=r"self\.last"):
        fit(validation_step=lambda self, batch: setattr(self, "last", batch[0][-4:]))


def test_none_for_some_pieces_is_announced(fit, modules):
    odd = next(iter(modules.loader(16)))[0][0, 0]
    with pytest.warns(AbreastWarning, match="returns None for only some"):
        fit(training_step=lambda self, batch: None if odd in batch[0] else self.loss(batch))


def test_an_error_on_a_piece_of_one_sample_says_that_the_batch_was_cut(fit, capsys):
    def training_step(self, batch):
        return F.binary_cross_entropy_with_logits(self(batch[0])[:, :1].squeeze(), batch[0][:, 0].sigmoid())

    fit(4, training_step=training_step)
    with pytest.raises(ValueError, match="Target size") as caught:
        fit(1, training_step=training_step)
    note = caught.value.__notes__[0] if sys.version_info >= (3, 11) else capsys.readouterr().err
    assert "the step got one of 1 sample" in note


def test_a_metric_does_not_warn_of_a_piece(cut):
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "No (positive|negative) samples")
        cut.by_abreast("Scoring", micro_batch_size=1)
    assert not caught


def test_attributes_are_not_copied_for_a_batch_that_is_not_cut(fit):
    class Vocabulary(dict):
        reads = 0

        def values(self):
            Vocabulary.reads += 1
            return super().values()

    def training_step(self, batch):
        self.kept.append(Vocabulary.reads)
        return self.loss(batch)

    module, _ = fit(
        None, training_step=training_step, setup=lambda self, stage: setattr(self, "words", Vocabulary(a=1))
    )
    assert module.kept[0] == module.kept[1]


def test_a_slice_far_longer_than_a_piece_keeps_the_batchs_first_rows(fit, modules):
    data = modules.loader(90, 90)
    module, _ = fit(4, data=data, validation_step=lambda self, batch: setattr(self, "first", batch[0][:70, :2]))
    assert module.first.equal(data.dataset.tensors[0][:70, :2])


def test_first_rows_that_cannot_be_probed_are_announced(fit):
    with pytest.warns(AbreastWarning, match=r"first few rows of each in self\.first"):
        fit(4, False, validation_step=lambda self, batch: setattr(self, "first", batch[0][:2]))


def test_a_count_of_batches_that_cannot_be_probed_may_reach_a_pieces_size(fit):
    def training_step(self, batch):
        self.count += 1
        return self.loss(batch)

    with pytest.warns(AbreastWarning, match="does not show how to join"):
        assert fit(4, False, epochs=3, training_step=training_step, count=0)[0].count == 6


def test_an_rnn_whose_weights_are_swapped_trains_on_a_cut_batch(modules):
    class Recurrent(modules.Plain):
        def __init__(self):
            super().__init__()
            self.rnn = nn.GRU(4, 4)

        def forward(self, x):
            weights = {name: 2 * each for name, each in self.rnn.named_parameters()}
            return self.net(torch.func.functional_call(self.rnn, weights, x[None])[0][0])

    found = [Recurrent(), Recurrent()]
    for module, size in zip(found, (None, 3), strict=True):
        abreast.from_lightning(module, micro_batch_size=size, progress=False).fit(modules.loader(16))
    torch.testing.assert_close(found[0].state_dict(), found[1].state_dict(), rtol=0, atol=1e-9)


@pytest.mark.parametrize("keep", [lambda x: x[:4], lambda x: (2 * x[:6, 0]).detach().tolist()])
def test_first_rows_that_fill_a_piece_and_cannot_be_probed_are_announced(fit, keep):
    with pytest.warns(AbreastWarning, match=r"first few rows of each in self\.first"):
        fit(4, False, validation_step=lambda self, batch: setattr(self, "first", keep(batch[0])))


def test_all_rows_that_cannot_be_probed_are_kept_beside_a_slice(fit, modules):
    def validation_step(self, batch):
        self(batch[0][:4])
        self.rows = batch[0][:8]

    assert fit(4, False, validation_step=validation_step)[0].rows.equal(modules.loader(16, seed=1).dataset[8:][0])


def test_a_count_on_which_the_pieces_agree_is_named_if_it_cannot_be_probed(fit, cut):
    def training_step(self, batch):
        self.log_dict({"numbers": float(batch[0].numel()), "beta": self.beta, "at": float(self.global_step)})
        self.total(float(len(batch[0])))
        self.mean(loss := self.loss(batch))
        return loss

    def setup(self, stage):
        self.beta, self.total, self.mean = 5.0, cut.torchmetrics.SumMetric(), cut.torchmetrics.MeanMetric()

    module, history = fit(4, training_step=training_step, setup=setup, epochs=2)
    assert (history[-1]["numbers"], module.total.compute()) == (32, 32)
    with pytest.warns(AbreastWarning, match=r"sums as 'numbers', the input of self\.total, since") as caught:
        fit(4, False, training_step=training_step, setup=setup, epochs=2)
    assert len(caught) == 1


SIZES, COUNTS, CACHE, FEATURES = [], {"steps": 0}, {}, []


def test_changes_outside_the_module_are_named_once(modules, tmp_path):
    class Leaking(modules.Plain):
        def training_step(self, batch, batch_idx):
            SIZES.append(len(batch[0]))
            COUNTS["steps"] += 1
            self.trainer.datamodule.calls.append("step")
            (tmp_path / f"{batch_idx}.txt").write_text(str(batch[1]))
            return self.loss(batch)

    SIZES.append(0), COUNTS.update(steps=1)
    names = r"COUNTS\['steps'\], SIZES, datamodule\.calls, the file .*0\.txt, outside"
    with pytest.warns(AbreastWarning, match=f"training_step changes {names}") as caught:
        abreast.from_lightning(Leaking(), micro_batch_size=4, progress=False).fit(modules.Data())
    assert len(caught) == 1


def test_a_cache_a_scratch_list_and_a_file_for_each_sample_are_not_named(fit, tmp_path):
    def training_step(self, batch):
        FEATURES.clear()
        FEATURES.append(CACHE.setdefault(len(batch[0]), torch.ones(len(batch[0]), 1)) * batch[0])
        for row in batch[0]:
            (tmp_path / f"{row[0]}.txt").write_text(str(row))
        return self.loss((FEATURES[0], batch[1]))

    fit(training_step=training_step)
    assert len(list(tmp_path.iterdir())) == 16
