"""Strategy against feature: cases that any strategy can run, each beside a reference in plain PyTorch.

    outcomes = abreast.launch(run_cases, "fsdp", tmp_path, devices=3, strategy="fsdp")  # or run_cases(..., devices=3)
    assert_cell("fsdp", "pieces", outcomes)

The data has 41 samples in batches of 8, so the last batch has fewer samples than there are ranks.
"""

import traceback
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import abreast
from abreast.errors import SetupError
from tests.reference import assert_same_weights, loss_of, make_loader, make_sgd, plain_loop

YES, REFUSED = "yes", "refused"
STRATEGIES = ["ddp", "torch-ddp", "fsdp", "dp", "ddp2", "horovod", "xla", "xla-spmd"]
REFUSALS = {
    ("torch-ddp", "master weights"): 'the strategy "ddp"',
    ("fsdp", "L-BFGS"): 'Use "ddp"',
}
"""The cells that are not YES, with words that the refusal must contain. docs/strategies.md shows the same table."""


@dataclass
class Bench:
    strategy: object
    folder: Path
    dtype: torch.dtype
    tolerance: float
    options: dict

    def model(self, outputs=3, dtype=None):
        """Its weights come from a generator of its own, since ranks may be threads."""
        model = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, outputs))
        generator = torch.Generator().manual_seed(outputs)
        for parameter in model.parameters():
            parameter.data = torch.randn(parameter.shape, generator=generator) * 0.4
        return model.to(dtype or self.dtype)

    def loader(self, dtype=None, **options):
        return make_loader(41, 8, dtype or self.dtype, **options)

    def trainer(self, model, optimizer, step=loss_of, **options):
        options = {"strategy": self.strategy, "progress": False, "seed": 1, **self.options, **options}
        return abreast.Trainer(model, optimizer, step, **options)

    def same(self, actual, expected):
        assert_same_weights(actual, expected, self.tolerance)


def sharded_layer(module):
    """For FSDP(modules=...), since these layers are too small to be chosen. The last is left to the whole step."""
    return getattr(module, "out_features", None) == 8


def pieces(bench):
    for size in (None, 3):
        model, expected = bench.model(), bench.model()
        optimizer, its_optimizer = make_sgd(model), make_sgd(expected)
        bench.trainer(model, optimizer, micro_batch_size=size).fit(bench.loader())
        plain_loop(expected, its_optimizer, bench.loader())
        bench.same(model, expected)
        for ours, theirs in zip(model.parameters(), expected.parameters(), strict=True):
            bench.same(optimizer.state[ours], its_optimizer.state[theirs])


def weights(bench):
    def mean_over_targets(model, batch):
        x, y = batch
        wanted = (y >= 0).to(x.dtype)
        losses = F.cross_entropy(model(x), y.clamp(min=0), reduction="none")
        return (losses * wanted).sum() / wanted.sum()  # with no target, the loss and its gradient are NaN

    def step(model, batch):
        return abreast.Output(mean_over_targets(model, batch), weight=(batch[1] >= 0).sum())

    loader = bench.loader()
    loader.dataset.tensors[1][[0, 1, 5, 14, 15, 18, 19, 20, 21, *range(24, 32)]] = -1
    model, expected = bench.model(), bench.model()
    bench.trainer(model, make_sgd(model), step, micro_batch_size=2).fit(loader)
    plain_loop(expected, make_sgd(expected), [b for b in loader if b[1].max() >= 0], loss=mean_over_targets)
    bench.same(model, expected)


def precision(bench):
    for name, dtype in (("bf16", torch.bfloat16), ("fp16", torch.float16)):

        def step(model, batch, dtype=dtype):
            logits, at = model(batch[0]), abreast.position()
            assert logits.dtype == dtype
            overflow = torch.inf if dtype == torch.float16 and (at.step, at.piece) == (2, 1) else 1.0
            loss = F.cross_entropy(logits.float(), batch[1]) / 16
            loss.register_hook(lambda gradient: gradient * overflow)
            return loss

        def reference(model, batch, dtype=dtype):
            with torch.autocast("cpu", dtype):
                return F.cross_entropy(model(batch[0]).float(), batch[1])

        model, expected = bench.model(dtype=torch.float32), bench.model(dtype=torch.float32)
        loader = bench.loader(torch.float32)
        bench.trainer(model, make_sgd(model, lr=1.6), step, precision=name, micro_batch_size=4).fit(loader)
        kept = [batch for index, batch in enumerate(loader) if name == "bf16" or index != 2]
        plain_loop(expected, make_sgd(expected), kept, loss=reference)
        assert_same_weights(model, expected, 2 * torch.finfo(dtype).eps)


def master_weights(bench):
    def step(model, batch):
        logits = model(batch[0])
        assert logits.dtype == torch.float32
        return F.cross_entropy(logits, batch[1])

    model, expected = bench.model(dtype=torch.float32), bench.model(dtype=torch.float32)
    bench.trainer(model, make_sgd(model), step, precision="bf16-master").fit(bench.loader(torch.float32))

    def reference(masters, batch):
        copies = {name: value.bfloat16() for name, value in masters.named_parameters()}
        return F.cross_entropy(torch.func.functional_call(masters, copies, batch[0].bfloat16()).float(), batch[1])

    plain_loop(expected, make_sgd(expected), bench.loader(torch.float32), loss=reference)
    assert_same_weights(model, expected, 2 * torch.finfo(torch.bfloat16).eps)
    assert not torch.equal(model[0].weight, model[0].weight.bfloat16().float())


def _clip_units(parameters):
    for parameter in parameters:
        weight, gradient = (values.view(len(values) if values.ndim > 1 else 1, -1) for values in _both(parameter))
        allowed = 0.05 * weight.norm(dim=1, keepdim=True).clamp(min=1e-3)
        gradient.mul_((allowed / gradient.norm(dim=1, keepdim=True)).clamp(max=1))


def _both(parameter):
    return parameter.detach(), parameter.grad


def clipping(bench):
    for clip, by_hand in (
        (0.3, lambda parameters: nn.utils.clip_grad_norm_(parameters, 0.3)),
        (abreast.optim.ClipNorm(0.1, order=torch.inf), lambda them: nn.utils.clip_grad_norm_(them, 0.1, torch.inf)),
        (abreast.optim.ClipValue(0.03), lambda parameters: nn.utils.clip_grad_value_(parameters, 0.03)),
        (abreast.optim.ClipAdaptive(0.05), _clip_units),
    ):
        model, expected = bench.model(), bench.model()
        bench.trainer(model, make_sgd(model), clip=clip, micro_batch_size=3).fit(bench.loader())
        optimizer = make_sgd(expected)
        for batch in bench.loader():
            optimizer.zero_grad()
            loss_of(expected, batch).backward()
            by_hand(list(expected.parameters()))
            optimizer.step()
        bench.same(model, expected)


def sam(bench):
    model, expected = bench.model(), bench.model()
    bench.trainer(model, abreast.optim.SAM(make_sgd(model), rho=0.2), clip=0.5, micro_batch_size=3).fit(bench.loader())
    optimizer, parameters = make_sgd(expected), list(expected.parameters())
    for batch in bench.loader():
        slopes = torch.autograd.grad(loss_of(expected, batch), parameters)
        norm = torch.cat([slope.flatten() for slope in slopes]).norm()
        uphill = {name: p + 0.2 * g / norm for (name, p), g in zip(expected.named_parameters(), slopes, strict=True)}
        optimizer.zero_grad()
        F.cross_entropy(torch.func.functional_call(expected, uphill, batch[0]), batch[1]).backward()
        nn.utils.clip_grad_norm_(parameters, 0.5)
        optimizer.step()
    bench.same(model, expected)


def lbfgs(bench):
    model, expected = bench.model(), bench.model()
    optimizer, its_optimizer = (torch.optim.LBFGS(each.parameters(), 0.1, max_iter=2) for each in (model, expected))
    bench.trainer(model, optimizer, micro_batch_size=3).fit(bench.loader(), steps=1)

    def closure():
        its_optimizer.zero_grad()
        loss = loss_of(expected, next(iter(bench.loader())))
        loss.backward()
        return loss

    its_optimizer.step(closure)
    bench.same(model, expected)


def several_optimizers(bench):
    def critic(models, batch):
        real, fake = batch[0], models["generator"](batch[0].flip(1)).detach()
        return F.softplus(-models["critic"](real)).mean() + F.softplus(models["critic"](fake)).mean()

    def generator(models, batch):
        return F.softplus(-models["critic"](models["generator"](batch[0].flip(1)))).mean()

    def build():
        models = {"critic": bench.model(1), "generator": bench.model(5)}
        return models, {name: make_sgd(model) for name, model in models.items()}

    steps = {"critic": critic, "generator": generator}
    (models, optimizers), (expected, its_optimizers) = build(), build()
    bench.trainer(models, optimizers, steps, micro_batch_size=3, every={"generator": 2}).fit(bench.loader())
    for index, batch in enumerate(bench.loader(), 1):
        for name in ("critic", "generator") if index % 2 == 0 else ("critic",):
            plain_loop(expected, its_optimizers[name], [batch], loss=steps[name])
    bench.same(nn.ModuleDict(models), nn.ModuleDict(expected))


def metrics(bench):
    def step(model, batch):
        logits = model(batch[0])
        return abreast.Output(F.cross_entropy(logits, batch[1]), preds=logits, target=batch[1])

    model, expected, loader = bench.model(), bench.model(), bench.loader()
    trainer = bench.trainer(model, make_sgd(model), step, metrics={"accuracy": abreast.metrics.Accuracy()})
    (row,) = trainer.fit(loader, loader)
    evaluated, predicted = trainer.evaluate(loader), trainer.predict(loader)
    optimizer, right, total = make_sgd(expected), 0, 0.0
    for x, y in loader:
        right += (expected(x).argmax(1) == y).sum().item()
        total += plain_loop(expected, optimizer, [(x, y)])[0] * len(y)
    x, y = loader.dataset.tensors
    logits = expected(x).detach()
    after = {"loss": F.cross_entropy(logits, y).item(), "accuracy": (logits.argmax(1) == y).sum().item() / 41}
    bench.same({name: row[name] for name in after}, {"loss": total / 41, "accuracy": right / 41})
    bench.same({name: row[f"val_{name}"] for name in after}, after)
    bench.same(evaluated, after)
    bench.same({"preds": predicted}, {"preds": logits})


def batch_loss(bench):
    def loss(model, hidden, y):
        return F.cross_entropy(model[4](hidden - hidden.mean(0) / 2), y) + (hidden @ hidden.T).logsumexp(1).mean() / 8

    def step(model, batch):
        return abreast.BatchLoss(lambda hidden, y: loss(model, hidden, y), model[:4](batch[0]), batch[1])

    for size in (None, 2):
        model, expected, batches = bench.model(), bench.model(), list(bench.loader())[-2:]
        bench.trainer(model, make_sgd(model), step, micro_batch_size=size).fit(batches)
        plain_loop(expected, make_sgd(expected), batches, loss=lambda model, b: loss(model, model[:4](b[0]), b[1]))
        bench.same(model, expected)


def resume(bench):
    def build():
        model = bench.model()
        optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3)
        return model, optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: 1 - done / 12)

    def fit(steps, run_dir=None):
        model, optimizer, scheduler = build()
        trainer = bench.trainer(model, optimizer, scheduler=scheduler, run_dir=run_dir)
        trainer.fit(bench.loader(), steps=steps, resume=run_dir is not None)
        return model

    fit(4, bench.folder / "resume")
    resumed, unbroken = fit(12, bench.folder / "resume"), fit(12)
    expected, optimizer, scheduler = build()
    plain_loop(expected, optimizer, bench.loader(), 2, scheduler=scheduler)
    bench.same(resumed, expected)
    assert_same_weights(resumed, unbroken, 0)


CASES = {
    "pieces": pieces,
    "weights": weights,
    "precision": precision,
    "master weights": master_weights,
    "clipping": clipping,
    "SAM": sam,
    "L-BFGS": lbfgs,
    "several optimizers": several_optimizers,
    "BatchLoss": batch_loss,
    "metrics": metrics,
    "resume": resume,
}


def run_cases(strategy, folder, features=tuple(CASES), dtype=torch.float64, **options):
    """By feature: YES, the refusal, or a traceback. `options` go to each Trainer; all ranks pass the same `folder`."""
    bench = Bench(strategy, Path(folder), dtype, 1e-9 if dtype == torch.float64 else 1e-5, options)
    outcomes = {}
    for feature in features:
        try:
            CASES[feature](bench)
            outcomes[feature] = YES
        except SetupError as error:
            outcomes[feature] = f"{REFUSED}: {error}"
        except Exception:
            outcomes[feature] = traceback.format_exc()
    return outcomes


def assert_cell(strategy, feature, outcomes):
    """`outcomes` is what `run_cases` returned, or a list of that by rank."""
    for outcome in (each[feature] for each in (outcomes if isinstance(outcomes, list) else [outcomes])):
        if words := REFUSALS.get((strategy, feature)):
            assert outcome.startswith(REFUSED) and words in outcome, outcome
        else:
            assert outcome == YES, outcome
