"""Which losses `fit` warns of. The plain loop decides what is right: a warning must mean that the weights differ."""

import itertools
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import abreast
from abreast import Output
from abreast.errors import AbreastWarning
from abreast.update.watch.spot_checks import SpotChecks
from tests.reference import make_sgd, plain_loop

SUM, WEIGHT, GIVEN, TERMS, MIXED = "a sum over", "weight=...", "Output.weight is", "different counts", "mixes the"
CLASS_WEIGHTS = torch.tensor([1.0, 2.3, 5.1, 0.7], dtype=torch.float64)
BATCH = 12


class Net(nn.Module):
    """Four classes and four features, as many as a piece has samples in one of the layouts."""

    def __init__(self):
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            self.body, self.head = nn.Linear(4, 4), nn.Linear(4, 4)
        self.scale = nn.Parameter(torch.tensor(0.3))
        self.double()

    def forward(self, x):
        return self.head(self.body(x).tanh())


def make_batches(size=BATCH, count=3):
    """Sequences of 6 tokens, of which a different number have a label."""
    generator = torch.Generator().manual_seed(1)
    batches = []
    for _ in range(count):
        x, y = torch.randn(size, 6, 4, generator=generator).double(), torch.randint(4, (size, 6), generator=generator)
        mask = torch.arange(6) < torch.randint(1, 7, (size, 1), generator=generator)
        batches.append({"x": x, "y": y, "mask": mask, "labels": y.masked_fill(~mask, -100)})
    return batches


class Terms:
    """The pieces that losses are written from."""

    def __init__(self, model, batch, rescale):
        self.m, self.x, self.y, self.mask, self.labels = model, *batch.values()
        self.n, self.count, self.rescale = len(self.x), self.mask.sum(), rescale
        self.out = model(self.x)
        self.each = F.cross_entropy(self.out.mT, self.y, reduction="none")
        self.first, self.second = self.out[:, 0], self.out[:, 1]
        self.truth = F.one_hot(self.y, 4).double()

    def ce(self, labels=None, **options):
        return F.cross_entropy(self.out.flatten(0, 1), (self.labels if labels is None else labels).flatten(), **options)

    def dice(self, axes):
        chances = self.out.softmax(-1)
        return 1 - (2 * (chances * self.truth).sum(axes) + 1) / ((chances + self.truth).sum(axes) + 1)

    def per_sample(self):
        return [F.cross_entropy(out, labels) for out, labels in zip(self.out, self.labels, strict=True)]

    def balance(self):
        chances = self.out.flatten(0, 1).softmax(-1)[:, :2]
        return 2 * (F.one_hot(chances.argmax(1), 2).double().mean(0) * chances.mean(0)).sum()

    def pairs(self):
        return torch.einsum("nc,mc->nm", self.first, self.second)

    def views(self):
        """The features of two views of each sample, from one call of the model."""
        return self.m(torch.cat([self.x[:, 0], self.x[:, 1]]))

    def tokens(self):
        return self.m(self.x.flatten(0, 1))

    def cosines(self):
        views = self.views()
        return F.cosine_similarity(views[:, None], views[None], dim=-1)

    def partners(self):
        return torch.eye(2 * self.n, dtype=torch.bool).roll(self.n, 0)

    def simclr(self):
        logits = self.cosines().masked_fill_(torch.eye(2 * self.n, dtype=torch.bool), -9e15) / 0.1
        return (logits.logsumexp(-1) - logits[self.partners()]).mean()

    def triplets(self):
        distances = torch.cdist(self.first, self.second)
        anchor = torch.arange(self.n)
        return (distances[anchor, anchor] - distances[anchor, anchor.roll(1)] + 1).relu()


def standardised(x, axis=0):
    return (x - x.mean(axis, keepdim=True)) / x.std(axis, keepdim=True)


def differences(rows):
    return rows[:, None] - rows[None]


def normalised(t):
    return t.each.mean() + 0.01 * sum(p.square().sum() for p in t.m.parameters())


RIGHT = {
    "a mean": lambda t: t.ce(t.y),
    "as many targets in each sample": lambda t: t.ce(t.y.masked_fill(torch.arange(6) > 3, -100)),
    "a weight": lambda t: Output(t.ce(), weight=t.count),
    "a weight in proportion": lambda t: Output(t.ce(label_smoothing=0.1), weight=t.count / 7),
    "class weights": lambda t: Output(t.ce(t.y, weight=CLASS_WEIGHTS), weight=CLASS_WEIGHTS[t.y].sum()),
    "a mask": lambda t: Output((t.each * t.mask).sum() / t.count.clamp(min=1), weight=t.count),
    "a mask, by its mean": lambda t: Output((t.each * t.mask).mean() / t.mask.double().mean(), weight=t.count),
    "a mask, by a product": lambda t: Output((t.each * t.mask).sum() * (1 / t.count.item()), weight=t.count),
    "a selection": lambda t: Output(t.each[t.mask].mean(), weight=t.count),
    "a mask within each sample": lambda t: ((t.each * t.mask).sum(1) / t.mask.sum(1)).mean(),
    "time first": lambda t: ((t.each * t.mask).T.sum(0) / t.mask.sum(1)).mean(),
    "a mask with no divisor": lambda t: (t.each * t.mask).mean(),
    "a mean whose count is undone": lambda t: t.ce() * t.count / t.n,
    "a sum over the size": lambda t: t.ce(reduction="sum") / t.n,
    "a sum over twice the size": lambda t: t.first.square().sum() / (2 * t.n),
    "a sum over the elements": lambda t: t.out.square().sum() / t.out.numel(),
    "a sum in bits": lambda t: t.each.sum() / (t.n * 0.693),
    "a sum times a share": lambda t: t.each.mean() + 0.1 / t.n * t.out.square().sum(),
    "a sum times the inverse": lambda t: (1 / t.n) * t.each.sum(),
    "a sum that is rescaled": lambda t: t.each.sum() * t.rescale,
    "a mean that is rescaled": lambda t: t.each.mean() * t.rescale * t.n,
    "a sum for each sample": lambda t: t.each.sum(1).mean(),
    "a mean for each feature": lambda t: t.first.square().mean(0).sum(),
    "batchmean": lambda t: F.kl_div(t.first.log_softmax(1), t.x[:, 0].softmax(1), reduction="batchmean"),
    "soft targets": lambda t: F.cross_entropy(t.first, t.x[:, 0].softmax(1)),
    "a penalty on weights": normalised,
    "a penalty beside a weight": lambda t: Output(t.ce() + t.m.head.weight.abs().mean(), weight=t.count),
    "orthogonal weights": lambda t: t.each.mean() + (t.m.head.weight @ t.m.head.weight.T - 1).square().sum().sqrt(),
    "a squared norm": lambda t: t.each.mean() + t.first.norm().square() / t.n,
    "a learned weight of a term": lambda t: t.each.mean() * (-t.m.scale).exp() + t.m.scale,
    "a stack of terms": lambda t: torch.stack([t.each.mean(), t.out.square().mean(), t.out.mean()]).sum(),
    "a weighted stack": lambda t: (torch.stack([t.each[:, k].mean() for k in range(4)]) * CLASS_WEIGHTS).sum(),
    "a loop over the samples": lambda t: sum(t.per_sample()) / t.n,
    "a stack of the samples": lambda t: torch.stack(t.per_sample()).mean(),
    "a loop over time": lambda t: sum(t.each[:, k].mean() for k in range(6)) / 6,
    "Dice for each sample": lambda t: t.dice(1).mean(),
    "Dice in a loop": lambda t: sum((o.exp().sum() + 1) / (o.square().sum() + 1) for o in t.out) / t.n,
    "a cosine classifier": lambda t: F.cross_entropy(t.first @ F.normalize(t.m.head.weight).T, t.y[:, 0]),
    "the diagonal of a product": lambda t: (t.first @ t.second.T).diagonal().mean(),
    "the diagonal of distances": lambda t: torch.cdist(t.first, t.second)[range(t.n), range(t.n)].exp().mean(),
    "pairs under an identity mask": lambda t: (t.pairs().exp() * torch.eye(t.n)).sum(1).mean(),
    "attention over tokens": lambda t: ((t.out @ t.out.mT).softmax(-1) @ t.out).square().mean(),
    "attention over features": lambda t: (t.out.mT @ t.out).logsumexp(1).mean(),
    "classes from a layer": lambda t: (t.first @ t.m.body(t.m.head.weight).T).logsumexp(1).mean(),
    "fixed classes": lambda t: (t.first @ torch.eye(4).double().flip(0)).logsumexp(1).mean(),
    "time first, in a layer": lambda t: t.m(t.x[:, :4].transpose(0, 1)).logsumexp(0).mean(),
    "a layer for each sample": lambda t: sum(t.m(x[:4]).logsumexp(0).mean() for x in t.x) / t.n,
    "advantages within each sample": lambda t: (t.each * standardised(t.x[..., 0], 1)).mean(),
    "a term that is switched off": lambda t: t.each.mean() + 0 * t.pairs().logsumexp(1).mean(),
    "a zero that keeps the graph": lambda t: t.each.mean() + (t.out * 0).sum(),
    "a checkpointed loss": lambda t: checkpoint(lambda x: t.m(x).square().mean(), t.x, use_reentrant=False),
    "a view with its partner": lambda t: t.cosines()[t.partners()].exp().mean(),
    "partners under a mask": lambda t: t.cosines().masked_fill(~t.partners(), 0).sum(1).mean(),
    "tokens that are split by sample": lambda t: sum(o.logsumexp(0).mean() for o in t.tokens().split(6)) / t.n,
    "tokens that get their shape back": lambda t: t.tokens().view(t.n, 6, 4).logsumexp(1).mean(),
    "tokens that a matrix pools": lambda t: (torch.eye(t.n).double().repeat_interleave(6, 1) @ t.tokens()).exp().mean(),
    "bags of different lengths": lambda t: (
        sum(t.m(x[m]).logsumexp(0).mean() for x, m in zip(t.x, t.mask, strict=True)) / t.n
    ),
    "an input that each sample normalises": lambda t: t.m(standardised(t.x, 1)).square().mean(),
    "an input with fixed statistics": lambda t: t.m((t.x - 0.1) / 1.1).square().mean(),
}
WRONG = {
    "ignored targets": (WEIGHT, lambda t: t.ce()),
    "ignored targets, in two dimensions": (WEIGHT, lambda t: F.cross_entropy(t.out.mT, t.labels)),
    "label smoothing": (WEIGHT, lambda t: t.ce(label_smoothing=0.1)),
    "class weights": (WEIGHT, lambda t: t.ce(t.y, weight=CLASS_WEIGHTS)),
    "a mask": (WEIGHT, lambda t: (t.each * t.mask).sum() / (t.count + 1e-8)),
    "a mask with a Python count": (WEIGHT, lambda t: (t.each * t.mask).sum() / t.count.item()),
    "a mask, by a product": (WEIGHT, lambda t: (t.each * t.mask).sum() * (1 / t.count.item())),
    "a selection": (WEIGHT, lambda t: t.each[t.mask].mean()),
    "a selection of errors": (WEIGHT, lambda t: F.mse_loss(t.out[t.mask], t.x[t.mask]).mean() / 2),
    "beside a penalty": (WEIGHT, lambda t: t.ce() + t.m.head.weight.square().sum()),
    "under a learned weight": (WEIGHT, lambda t: t.ce() * t.m.scale.exp()),
    "another weight": (GIVEN, lambda t: Output(t.ce(), weight=t.count + 5)),
    "a weight for a plain mean": (GIVEN, lambda t: Output(t.ce(t.y), weight=t.count)),
    "two normalisers": (TERMS, lambda t: t.ce() + t.out.square().mean()),
    "two normalisers and a weight": (TERMS, lambda t: Output(t.ce() + t.out.square().mean(), weight=t.count)),
    "a sum": (SUM, lambda t: t.each.sum()),
    "a summed reduction": (SUM, lambda t: t.ce(reduction="sum")),
    "a sum with a weight": (SUM, lambda t: Output(t.ce(reduction="sum"), weight=t.count)),
    "a tenth of a sum": (SUM, lambda t: 0.1 * (t.out - t.x).square().sum()),
    "a sum of means": (SUM, lambda t: t.each.mean(1).sum()),
    "a sum beside a mean": (SUM, lambda t: t.each.mean() - t.first.sum()),
    "a sum over the batch's size": (SUM, lambda t: t.each[:, 0].sum() / BATCH),
    "a sum over a constant": (SUM, lambda t: t.each.sum() / 101),
    "in-batch negatives": (MIXED, lambda t: F.cross_entropy(t.first @ t.second.T / 0.1, torch.arange(t.n))),
    "Dice over the batch": (MIXED, lambda t: t.dice((0, 1, 2))),
    "Dice over the batch, by class": (MIXED, lambda t: t.dice((0, 1)).mean()),
    "a root of a mean": (MIXED, lambda t: F.mse_loss(t.out, t.x).sqrt()),
    "a router's balance": (MIXED, lambda t: t.each.mean() + t.balance()),
}
ALONG_SAMPLES = {
    "a sigmoid of pairs": lambda t: -F.logsigmoid((2 * torch.eye(t.n) - 1) * t.pairs()).sum(1).mean(),
    "keys with no gradient": lambda t: (t.first @ t.second.detach().T).logsumexp(1).mean(),
    "a variance": lambda t: (1 - t.first.var(0).sqrt()).relu().mean(),
    "a summed covariance": lambda t: (t.first.T @ t.second / t.n - torch.eye(4)).square().sum(),
    "a covariance, in place": lambda t: (t.first.T @ t.second).diagonal().add_(-1).pow(2).sum(),
    "selected triplets": lambda t: t.triplets()[t.y[:, 0] > 0].sum() / 2,
    "proxies": lambda t: (t.first @ F.normalize(t.m.head.weight).T).logsumexp(0).mean(),
    "ranking": lambda t: F.softplus(t.first[:, :1] - t.first[:, 0]).mean(),
    "survival": lambda t: t.first[:, 0][t.x[:, 0, 0].argsort()].logcumsumexp(0).mean(),
    "normalised advantages": lambda t: (t.each[:, 0] * standardised(t.x[:, 0, 0])).mean(),
    "cosines of concatenated views": Terms.simclr,
    "a mean of cosines": lambda t: t.cosines().mean(),
    "distances of concatenated views": lambda t: torch.cdist(views := t.views(), views).mean(),
    "norms of differences": lambda t: differences(t.views()).norm(dim=-1).mean(),
    "uniformity": lambda t: torch.pdist(t.views()).square().neg().exp().mean(),
    "views that are split again": lambda t: torch.cdist(*t.views().chunk(2)).mean(),
    "views that are stacked": lambda t: differences(t.out[:, :2].flatten(0, 1)).square().mean(),
    "a covariance of views": lambda t: ((views := t.views()).T @ views).square().mean(),
}


def outcome(form, micro_batch_size, size=BATCH, **options):
    """The warnings of a fit, and its distance from the plain loop."""

    def step(model, batch):
        return form(Terms(model, batch, abreast.position().batch_size / abreast.position().size))

    def plain(model, batch):
        result = form(Terms(model, batch, 1))
        return result.loss if isinstance(result, Output) else result

    model, expected, batches = Net(), Net(), make_batches(size)
    plain_loop(expected, make_sgd(expected, 0.01), batches, loss=plain)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", AbreastWarning)
        options = {"devices": 1, "micro_batch_size": micro_batch_size, "progress": False, **options}
        abreast.Trainer(model, make_sgd(model, 0.01), step, **options).fit(batches)
    distance = max((a - b).abs().max().item() for a, b in zip(model.parameters(), expected.parameters(), strict=True))
    return [str(each.message) for each in caught if each.category is AbreastWarning], distance


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_loss_gets_no_warning(name):
    for micro_batch_size, size in [(4, 12), (3, 8), (1, 3), (2, 4)]:
        said, distance = outcome(RIGHT[name], micro_batch_size, size)
        assert distance < 1e-9 and not said, (micro_batch_size, size)


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_loss_gets_one_warning_with_its_cause(name):
    cause, form = WRONG[name]
    for micro_batch_size in (3, 6):
        said, distance = outcome(form, micro_batch_size)
        assert distance > 1e-7 and len(said) == 1 and cause in said[0] and "BatchLoss" in said[0], micro_batch_size


@pytest.mark.parametrize("name", ALONG_SAMPLES)
def test_a_loss_in_which_samples_meet_is_only_told_to_use_batch_loss(name):
    said, distance = outcome(ALONG_SAMPLES[name], 4)
    assert distance > 1e-7 and len(said) == 1 and MIXED in said[0]


@pytest.mark.parametrize(
    "normalise",
    [lambda x: x - x.mean(), lambda x: x - x.mean(0), lambda x: x / x.std(), lambda x: standardised(x / 255, (0, 1))],
    ids=["mean", "mean of each element", "deviation", "both, for each feature"],
)
def test_an_input_that_is_normalised_over_the_piece_gets_a_warning(normalise):
    said, distance = outcome(lambda t: t.m(normalise(t.x)).square().mean(), 4)
    assert distance > 1e-7 and len(said) == 1 and "Use fixed statistics" in said[0]


def test_advantages_that_the_dataset_has_normalised_get_no_warning():
    def step(model, batch):
        return (model(batch[0])[:, 0] * batch[1]).mean()

    groups = [(each["x"][:, 0], standardised(each["x"][:, 1, 0].view(3, 4), 1).flatten()) for each in make_batches()]
    with warnings.catch_warnings():
        warnings.simplefilter("error", AbreastWarning)
        abreast.Trainer(model := Net(), make_sgd(model), step, devices=1, micro_batch_size=4, progress=False).fit(
            groups
        )


def test_reading_the_graph_recomputes_nothing():
    calls = []

    def layer(model, x):
        calls.append(None)
        return model(x).square()

    assert not outcome(lambda t: checkpoint(layer, t.m, t.x, use_reentrant=False).mean(), 4)[0]
    assert len(calls) == 2 * (3 + 9)  # forward and backward, for the plain loop's batches and for the pieces


@pytest.mark.parametrize("name", ["a sum", "two normalisers", "Dice over the batch"])
def test_the_advice_gives_the_plain_loop_and_no_warning(name):
    def whole(out, x, y, mask, labels):
        return WRONG[name][1](Terms(lambda _: out, {"x": x, "y": y, "mask": mask, "labels": labels}, 1))

    def form(t):
        values = t.out, t.x, t.y, t.mask, t.labels
        return whole(*values) if t.n == BATCH else abreast.BatchLoss(whole, *values)

    said, distance = outcome(form, 4)
    assert distance < 1e-9 and not said


def warnings_of_a_long_fit(form, count=30, size=BATCH, **options):
    """`form` gets the step's number too."""

    def step(model, batch):
        at = abreast.position()
        return form(Terms(model, batch, at.batch_size / at.size), at.step)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", AbreastWarning)
        options = {"devices": 1, "micro_batch_size": 4, "progress": False, **options}
        abreast.Trainer(model := Net(), make_sgd(model, 0.01), step, **options).fit(make_batches(size, count))
    return [str(each.message) for each in caught if each.category is AbreastWarning]


LATE = {
    "a weight that grows from 0": (MIXED, lambda t, step: t.each.mean() + max(0, step - 15) / 10 * t.balance()),
    "a term that is switched on": (TERMS, lambda t, step: t.each.mean() + (t.each[t.mask].mean() if step > 15 else 0)),
    "targets that are ignored later": (WEIGHT, lambda t, step: t.ce(t.labels if step > 15 else t.y)),
}


@pytest.mark.parametrize("name", LATE)
def test_a_fault_that_begins_later_gets_one_warning(name):
    cause, form = LATE[name]
    (said,) = warnings_of_a_long_fit(form)
    assert cause in said and "The first batches did not show this" in said


@pytest.mark.parametrize("strategy", ["ddp", "dp"])
def test_a_fault_that_begins_later_is_seen_across_ranks(strategy):
    cause, form = LATE["a term that is switched on"]
    (said,) = warnings_of_a_long_fit(form, devices=["cpu"] * 2, micro_batch_size=None, timeout=300, strategy=strategy)
    assert cause in said


def test_a_fault_of_the_first_batches_is_not_named_again():
    assert len(warnings_of_a_long_fit(lambda t, step: t.ce() + (t.balance() if step > 5 else 0))) == 1


def test_one_later_batch_that_looks_wrong_gets_no_warning():
    assert not warnings_of_a_long_fit(lambda t, step: t.ce(t.labels if step == 19 else t.y))
    assert warnings_of_a_long_fit(lambda t, step: t.ce(t.labels if step in (19, 22) else t.y))


def test_later_checks_are_few_and_never_far_apart():
    spot, due = SpotChecks(), []
    for batch in range(10_000):
        if spot.is_due():
            due.append(batch)
            spot.confirms(None)
    assert len(due) < 50 and max(b - a for a, b in itertools.pairwise([*due, 10_000])) == 250


def test_a_batch_of_one_piece_gets_no_warning():
    for name in ("ignored targets", "a sum", "in-batch negatives"):
        said, distance = outcome(WRONG[name][1], BATCH)
        assert distance < 1e-9 and not said


@pytest.mark.parametrize(
    "options", [{"precision": "bf16-true"}, {"precision": "O2"}, {"execution": "no-read"}], ids=str
)
def test_precision_and_execution_change_no_verdict(options):
    assert not outcome(RIGHT["a weight"], 4, **options)[0]
    assert WEIGHT in outcome(WRONG["ignored targets"][1], 4, **options)[0][0]


def test_the_loss_inside_a_transformers_model_is_seen():
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=4, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2
    )
    batches = [{"input_ids": batch["y"], "labels": batch["labels"]} for batch in make_batches()]

    def fit(weight):
        model = transformers.LlamaForCausalLM(config)
        step = lambda model, batch: Output(model(**batch).loss, weight=weight(batch["labels"] != -100))  # noqa: E731
        abreast.Trainer(model, make_sgd(model), step, devices=1, micro_batch_size=4, progress=False).fit(batches)

    with pytest.warns(AbreastWarning, match="ignored targets"):
        fit(lambda mask: None)
    with pytest.warns(AbreastWarning, match=GIVEN):  # the model predicts no first token
        fit(lambda mask: mask.sum())
    with warnings.catch_warnings():
        warnings.simplefilter("error", AbreastWarning)
        fit(lambda mask: mask[:, 1:].sum())
