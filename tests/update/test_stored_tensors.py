"""Tensors that one optimizer's step stores for another's, and the manual's patterns for them."""

import contextlib
import functools
import random
import re
import sys
import types
import warnings
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import abreast
from abreast.errors import AbreastWarning
from tests.reference import assert_same_weights

KEPT = {}


@pytest.fixture(autouse=True)
def nothing_is_kept():
    KEPT.clear()


def make_gan():
    torch.manual_seed(0)
    models = nn.ModuleDict({"generator": nn.Linear(2, 2), "critic": nn.Linear(2, 1)}).double()
    return models, {name: torch.optim.SGD(model.parameters(), lr=0.1) for name, model in models.items()}


def batches(size=8):
    return list(torch.randn(4, size, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(1)))


def steps_with(store, load):
    def generator_step(models, real):
        fakes = models["generator"](real.cos())
        store(models, fakes.detach())
        return F.softplus(-models["critic"](fakes)).mean()

    def critic_step(models, real):
        return F.softplus(-models["critic"](real)).mean() + F.softplus(models["critic"](load(models, real))).mean()

    return {"generator": generator_step, "critic": critic_step}


@contextlib.contextmanager
def listening():
    abreast.world().member.warned.clear()
    said = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", AbreastWarning)
        yield said
    said += [str(each.message) for each in caught if each.category is AbreastWarning]


def said_by(steps, data=None, micro_batch_size=4):
    with listening() as said:
        trainer = abreast.Trainer(*make_gan(), steps, devices=1, micro_batch_size=micro_batch_size, progress=False)
        trainer.fit(data or batches())
    return said


def in_global():
    return steps_with(lambda _, fakes: KEPT.update(fakes=fakes), lambda *_: KEPT["fakes"]), "KEPT['fakes']"


def in_attribute():
    return steps_with(lambda model, fakes: setattr(model, "fakes", fakes), lambda model, _: model.fakes), "model.fakes"


def in_closure():
    last = None

    def store(_, fakes):
        nonlocal last
        last = fakes

    return steps_with(store, lambda *_: last), "last"


def in_place():
    kept = torch.zeros(4, 2, dtype=torch.float64)
    return steps_with(lambda _, fakes: kept.copy_(fakes), lambda *_: kept), "kept"


def under_two_names():
    def store(_, fakes, outbox):
        outbox["fakes"] = fakes

    box = {}
    return steps_with(functools.partial(store, outbox=box), lambda *_: box["fakes"]), "box['fakes']"


def in_list(take=lambda made: made[-1]):
    made = []
    return steps_with(lambda _, fakes: made.append(fakes), lambda *_: take(made)), "made[1]"


def in_stack():
    return in_list(list.pop)[0], "made[0]"


def in_queue():
    """Each piece takes what the same piece has added."""
    return in_list(lambda made: made.pop(0))[0]


def only_a_list_of_records():
    return in_list(lambda made: torch.ones(len(made[-1]), 2, dtype=torch.float64))[0]


@pytest.mark.parametrize("case", [in_global, in_attribute, in_closure, in_place, under_two_names, in_list, in_stack])
def test_a_tensor_that_each_piece_overwrites_for_a_later_step_gets_a_warning(case):
    steps, name = case()
    (text,) = said_by(steps)
    assert f"reads {name}," in text and "docs/recipes/gans.md" in text


@pytest.mark.parametrize(("size", "micro_batch_size"), [(7, 4), (20, 2)])
def test_so_it_does_with_uneven_pieces_and_with_more_than_are_watched(size, micro_batch_size):
    (text,) = said_by(in_global()[0], batches(size), micro_batch_size)
    assert "KEPT['fakes']" in text


@pytest.mark.parametrize("engines", [1, 2])
def test_so_it_does_in_a_loop_of_ones_own(engines):
    (models, optimizers), (steps, _) = make_gan(), in_global()
    with listening() as said, contextlib.ExitStack() as stack:
        chosen = list(optimizers.values())[:engines]
        made = [abreast.Engine(models, optimizer, micro_batch_size=4) for optimizer in chosen]
        for engine in made:
            stack.callback(engine.close)
        for batch in batches():
            made[0].update(batch, steps["generator"])
            made[-1].update(batch, steps["critic"])
    assert len(said) == 1 and "KEPT['fakes']" in said[0]


def cached(fits):
    def table(size):
        if "table" not in KEPT or not fits(len(KEPT["table"]), size):
            KEPT["table"] = torch.arange(size, dtype=torch.float64)[:, None].expand(-1, 2) + 1
        return KEPT["table"][:size]

    return steps_with(lambda _, fakes: table(len(fakes)), lambda _, real: table(len(real)))


def growing():
    def grow(*_):
        KEPT["table"] = torch.ones(len(KEPT.get("table", ())) + 4, 2, dtype=torch.float64)

    return steps_with(grow, lambda _, real: KEPT["table"][: len(real)])


def own_rows():
    kept = torch.zeros(8, 2, dtype=torch.float64)
    rows = lambda: abreast.position().rows  # noqa: E731
    return steps_with(lambda _, fakes: kept.__setitem__(rows(), fakes), lambda *_: kept[rows()])


def same_for_all_pieces():
    store = lambda model, _: KEPT.update(bias=model["generator"].bias.detach().clone())  # noqa: E731
    return steps_with(store, lambda _, real: real + KEPT["bias"])


def only_a_record():
    return steps_with(lambda _, fakes: KEPT.update(fakes=fakes), lambda _, real: real.sin())


@pytest.mark.parametrize("size", [7, 8])
@pytest.mark.parametrize(
    "case",
    [
        lambda: cached(int.__eq__),
        lambda: cached(int.__ge__),
        growing,
        own_rows,
        same_for_all_pieces,
        only_a_record,
        in_queue,
        only_a_list_of_records,
    ],
)
def test_a_cache_or_a_record_gets_no_warning(case, size):
    assert said_by(case(), batches(size)) == []


@pytest.mark.backend
def test_verify_names_the_stored_tensor_and_no_other_cause():
    def store(model, fakes):
        model.record, KEPT["fakes"] = fakes.sum(), fakes

    steps = steps_with(store, lambda *_: KEPT["fakes"])
    verdict = abreast.Trainer(*make_gan(), steps, micro_batch_size=4, progress=False).verify(batches(), steps=2)
    assert verdict.causes == ("state",) and "KEPT['fakes']" in str(verdict)


# The recipe


class Recording:
    """Notes the global generator's draws."""

    def __init__(self):
        self.draws = []

    def random(self):
        self.draws.append(random.random())
        return self.draws[-1]

    def randrange(self, stop):
        self.draws.append(random.randrange(stop))
        return self.draws[-1]


def plain_gan(data, draws=None):
    """With `draws`, the critic gets its fakes through a pool of 10."""
    (models, optimizers), pool = make_gan(), []

    def swapped(fake):
        if len(pool) < 10:
            pool.append(fake)
        elif next(draws) < 0.5:
            slot = next(draws)
            fake, pool[slot] = pool[slot], fake
        return fake

    def update(name, loss):
        models.zero_grad()
        loss.mean().backward()
        optimizers[name].step()

    for real in data:
        fakes = models["generator"](real.cos())
        update("generator", F.softplus(-models["critic"](fakes)))
        fakes = fakes.detach() if draws is None else torch.stack([swapped(fake) for fake in fakes.detach()])
        update("critic", F.softplus(-models["critic"](real)) + F.softplus(models["critic"](fakes)))
    return models


@pytest.mark.backend
def test_the_recipes_patterns_equal_a_plain_loop(monkeypatch):
    page = (Path(__file__).parents[2] / "docs/recipes/gans.md").read_text(encoding="utf-8")
    monkeypatch.setitem(sys.modules, "__main__", recipe := types.ModuleType("__main__"))
    exec("".join(re.findall(r"^```python\n(.*?)^```$", page, re.MULTILINE | re.DOTALL)), vars(recipe))
    recipe.generate = lambda models, real: models["generator"](real.cos())
    data = [*batches(), batches(3)[0]]

    def trained(step, **options):
        models = make_gan()[0]
        models["generator"].register_buffer("fakes", torch.zeros(8, 2).double(), persistent=False)
        recipe.models = {**models, "pool": recipe.Pool(10, 2).double()}
        with listening() as said:
            recipe.train({"generator": step, "critic": recipe.critic_step}, data, seed=0, progress=False, **options)
        assert said == []
        return models

    recipe.random = Recording()
    trained(recipe.pooling_step, devices=1)
    draws, recipe.random = recipe.random.draws, random
    assert any(type(draw) is int for draw in draws)
    for options in ({"devices": 1, "micro_batch_size": 3}, {"devices": 2, "micro_batch_size": 3}):
        assert_same_weights(trained(recipe.generator_step, **options), plain_gan(data))
        assert_same_weights(trained(recipe.pooling_step, **options), plain_gan(data, iter(draws)))

    models, real = recipe.models, data[0]
    optimizers = {name: torch.optim.SGD(models[name].parameters(), lr=0.1) for name in ("generator", "critic")}
    steps = {"generator": recipe.pooling_step, "critic": recipe.critic_step}
    values = abreast.Trainer(models, optimizers, steps, devices=1, micro_batch_size=3).evaluate([real])
    loss = F.softplus(-models["critic"](real)) + F.softplus(models["critic"](recipe.generate(models, real)))
    assert values["critic/loss"] == pytest.approx(loss.mean().item(), abs=1e-9)
