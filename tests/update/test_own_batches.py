"""`Engine.update` and `Engine.backward` on the user's own tensors, as from a replay buffer."""

import copy
import threading
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import abreast
from abreast.comm import sentinel
from abreast.data import Batches, Sharded, Tokens
from abreast.errors import AbreastWarning, DataError, SetupError
from abreast.optim import OnMetric, PerEpoch
from tests.reference import assert_same_weights, loss_of, make_data, make_loader, make_model, make_sgd, plain_loop
from tests.support.processes import wait_for

X, Y = make_data().tensors
SIZES = [8, 7, 2, 1, 8, 5]


def replayed():
    """Draws from the global generator between the updates, as a replay buffer does."""
    torch.manual_seed(1)
    for size in SIZES:
        rows = torch.randint(len(X), (size,))
        yield X[rows], Y[rows]


def halving(optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)


def with_preds(model, batch):
    return abreast.Output(F.cross_entropy(logits := model(batch[0]), batch[1]), preds=logits, target=batch[1])


def in_order(preds, target):
    return float((target * torch.arange(len(target))).sum())


def train(wrap=lambda batch: batch, step=loss_of, model=None, **options):
    model = model or make_model()
    optimizer = make_sgd(model)
    engine = abreast.Engine(model, optimizer, step, scheduler=halving(optimizer), seed=0, **options)
    losses = [engine.update(wrap(batch)).loss for batch in replayed()]
    values = engine.epoch_values()
    engine.close()
    return model.state_dict(), losses, values


def own_part(batch):
    """Uneven parts, and none for a rank that the batch does not reach."""
    world = abreast.world()
    x, y = (values.tensor_split(world.size)[world.rank] for values in batch)
    return Sharded((x, y) if len(x) else None)


def time_major(batch):
    def cut(batch, start, stop):
        return SimpleNamespace(x=batch.x[:, start:stop], y=batch.y[start:stop])

    return Batches(SimpleNamespace(x=batch[0].T, y=batch[1]), size=lambda batch: len(batch.y), cut=cut)


def rounded_differently(batch):
    return batch[0] * (1 + 4e-16 * abreast.world().rank), batch[1]


FORMS = {
    "tuple": {},
    "accumulated": {"micro_batch_size": 2},
    "dict": {
        "wrap": lambda b: {"x": b[0], "y": b[1].numpy()},
        "step": lambda m, b: loss_of(m, (b["x"], torch.tensor(b["y"]))),
    },
    "declared": {"wrap": time_major, "step": lambda model, batch: loss_of(model, (batch.x.T, batch.y))},
    "sharded": {"wrap": own_part, "micro_batch_size": 2},
    "rounded": {"wrap": rounded_differently},
    "no-read": {"execution": "no-read"},
    "metrics": {"step": with_preds, "metrics": {"order": in_order}, "micro_batch_size": 3},
}


def actor_and_critic(use_engines):
    """The actor's loss runs through the critic, which has its own Engine and is stepped by hand."""
    actor, critic = make_model(), nn.Sequential(nn.Linear(3, 5), make_model(seed=1)).double()
    with torch.no_grad():
        critic[0].weight.fill_(0.3), critic[0].bias.zero_()
    steps = [
        (critic, lambda critic, batch: loss_of(critic, (actor(batch[0]).detach(), batch[1]))),
        (actor, lambda actor, batch: critic(actor(batch[0])).square().mean()),
    ]
    optimizers = [make_sgd(model) for model, _ in steps]
    engines = [abreast.Engine(model, step=step, micro_batch_size=3) for model, step in steps if use_engines]
    for batch in replayed():
        for k, (model, step) in enumerate(steps):
            if use_engines:
                engines[k].backward(batch)
            else:
                optimizers[k].zero_grad()
                step(model, batch).backward()
            optimizers[k].step()
    for engine in engines:
        engine.close()
    return nn.ModuleList([actor, critic]).state_dict()


def soft_actor_critic(use_engine, temperature=lambda value: value.requires_grad_()):
    """The critic learns from each batch. The actor and the temperature learn twice from every second one."""

    def build():
        nets = {"critic": make_model(), "actor": make_model(seed=1), "target": make_model(seed=2)}
        log_alpha = temperature(torch.zeros(1, dtype=torch.float32 if use_engine else torch.float64))
        optimizers = {name: make_sgd(nets[name]) for name in ("critic", "actor")}
        optimizers["alpha"] = torch.optim.SGD([log_alpha], 0.1, momentum=0.9)
        steps = {
            "critic": lambda nets, batch: loss_of(nets["critic"], batch) * log_alpha.exp().sum(),
            "actor": lambda nets, batch: (
                (nets["actor"](batch[0]) - log_alpha * nets["critic"](batch[0])).square().mean()
            ),
            "alpha": lambda nets, batch: (log_alpha.exp() * (loss_of(nets["actor"], batch) - 0.5)).sum(),
        }
        engine = use_engine and abreast.Engine(nets, optimizers, steps, precision="fp64", micro_batch_size=3)
        return nets, log_alpha, optimizers, steps, engine

    nets, log_alpha, optimizers, steps, engine = build()
    for number, batch in enumerate(list(replayed())):
        if engine and number == 4:
            saved = copy.deepcopy(engine.state_dict())
            nets, log_alpha, optimizers, steps, engine = build()
            engine.load_state_dict(saved)
        for name in ["critic", *["actor", "alpha"] * (2 * (number % 2))]:
            if engine:
                engine.update(batch, name)
            else:
                plain_loop(nets, optimizers[name], [batch], loss=steps[name])
    return nn.ModuleDict(nets).state_dict() | {"log_alpha": log_alpha.detach()}


def with_dropout(saved=None):
    model = make_model(nn.Dropout(0.5))
    optimizer = make_sgd(model)
    engine = abreast.Engine(
        model,
        optimizer,
        with_preds,
        scheduler=halving(optimizer),
        micro_batch_size=3,
        seed=0,
        metrics={"order": in_order},
    )
    if saved:
        engine.load_state_dict(saved)
    for batch in list(replayed())[engine.step :]:
        engine.update(batch)
        if engine.step == 3:
            saved = copy.deepcopy(engine.state_dict())
    return engine.weights(), engine.epoch_values(), saved


def refusals():
    rank, model, found = abreast.world().rank, make_model(), {}
    engine = abreast.Engine(model, make_sgd(model), loss_of)
    engine.update((X[:8], Y[:8]))
    before, one_value = copy.deepcopy(model.state_dict()), X.clone()
    one_value[21, 3] += 1e-6 * (rank == 2)
    cases = {
        "one value": (one_value, Y),
        "length": (X[: 8 + rank], Y[: 8 + rank]),
        "array": {"x": X, "reward": np.full(len(X), float(rank))},
        "object": Batches(SimpleNamespace(x=X, done=rank == 1), size=lambda batch: len(batch.x)),
        "wrapper": Sharded((X, Y)) if rank else (X, Y),
    }
    for name, batch in cases.items():
        with pytest.raises(DataError) as caught:
            engine.update(batch)
        found[name] = str(caught.value)
    assert_same_weights(model, before, 0)
    assert engine.step == 1
    engine = abreast.Engine(model, make_sgd(model), loss_of, bitwise=True, micro_batch_size=2)
    with pytest.raises(SetupError, match="bitwise"):
        engine.update(Sharded((X, Y)))
    engine.close()
    return found


def everything(saved):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = {name: train(**options) for name, options in FORMS.items()}
        found |= {"two engines": actor_and_critic(True), "dropout": with_dropout(), "resumed": with_dropout(saved)}
        found |= {"tensor": soft_actor_critic(True), "parameter": soft_actor_critic(True, nn.Parameter)}
        found["warnings"] = [str(each.message) for each in caught]
        found["refusals"] = refusals() if abreast.world().size > 1 else None
    return found


@pytest.fixture(scope="module")
def results():
    with torch.random.fork_rng(devices=[]):
        saved = with_dropout()[2]
        return {count: abreast.launch(everything, copy.deepcopy(saved), devices=count) for count in (1, 3)}


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("form", FORMS)
def test_own_batches_equal_the_plain_loop(results, count, form):
    expected = make_model()
    optimizer = make_sgd(expected)
    losses = plain_loop(expected, optimizer, replayed(), scheduler=halving(optimizer))
    for weights, its_losses, values in (result[form] for result in results[count]):
        assert_same_weights(weights, expected)
        assert its_losses == pytest.approx(losses, abs=1e-9)
        assert values["loss"] == pytest.approx(np.average(losses, weights=SIZES), abs=1e-9)
        if form == "metrics":
            assert values["order"] == in_order(None, torch.cat([y for _, y in replayed()]))


@pytest.mark.parametrize("count", [1, 3])
def test_two_engines_whose_steps_use_each_others_model_equal_the_plain_loop(results, count):
    assert_same_weights(results[count][-1]["two engines"], actor_and_critic(False))


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("temperature", ["tensor", "parameter"])
def test_steps_run_by_name_and_a_temperature_with_its_own_optimizer_equal_the_plain_loop(results, count, temperature):
    assert_same_weights(results[count][-1][temperature], soft_actor_critic(False))


@pytest.mark.parametrize("case", ["dropout", "resumed"])
def test_dropout_is_the_same_on_any_number_of_processes_and_after_a_resume(results, case):
    (expected, values, _), (weights, its_values, _) = results[1][0]["dropout"], results[3][-1][case]
    assert_same_weights(weights, expected)
    assert its_values == pytest.approx(values, abs=1e-9)


def test_only_sharded_batches_get_a_warning(results):
    assert [text for text in results[3][0]["warnings"] if "already sharded" not in text] == []
    assert len(results[3][0]["warnings"]) == 1


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("one value", "step 2: batch[0] on rank 2"),
        ("length", "batch[0] on rank 1"),
        ("array", "batch['reward'] on rank 1"),
        ("object", "batch.done on rank 1"),
        ("wrapper", "Sharded(None)"),
    ],
)
def test_batches_that_differ_are_refused_on_every_rank(results, case, words):
    assert [words in result["refusals"][case] for result in results[3]] == [True] * 3


def test_each_update_has_its_own_random_numbers_even_on_the_same_tensors():
    model, drawn, batch = make_model(), [], (X, Y)

    def step(model, batch):
        drawn.append(float(torch.rand(())))
        return loss_of(model, batch or (X, Y))

    engine = abreast.Engine(model, make_sgd(model), step)
    for handle in engine.batches([batch]):
        for each in (batch, handle, batch, handle, None, None):
            engine.update(each)
    assert len(set(drawn)) == 6
    assert engine.step == 5


def test_own_batches_between_a_loaders_leave_its_place_alone():
    def run(engine, loader):
        for batch in engine.batches(loader):
            engine.update((X[:5], Y[:5]))
            engine.update(batch)
            if engine.step == 4:
                saved.append(copy.deepcopy(engine.state_dict()))

    saved, (model, resumed, expected) = [], (make_model() for _ in range(3))
    run(abreast.Engine(model, make_sgd(model), loss_of), make_loader())
    (engine := abreast.Engine(resumed, make_sgd(resumed), loss_of)).load_state_dict(saved[0])
    run(engine, make_loader())
    plain_loop(expected, make_sgd(expected), [each for batch in make_loader() for each in ((X[:5], Y[:5]), batch)])
    assert_same_weights(model, expected)
    assert_same_weights(resumed, expected)
    assert (engine.step, engine.epoch) == (10, 1)


def test_end_epoch_steps_the_schedule_and_starts_the_values_afresh():
    model = make_model()
    optimizer = make_sgd(model)
    engine = abreast.Engine(model, optimizer, loss_of, scheduler=PerEpoch(halving(optimizer)))
    for epoch in (1, 2):
        losses = [engine.update((X, Y)).loss for _ in range(2)]
        engine.end_epoch()
        engine.end_epoch()
        assert engine.epoch_values()["loss"] == pytest.approx(sum(losses) / 2, abs=1e-9)
        assert (engine.epoch, optimizer.param_groups[0]["lr"]) == (epoch, 0.1 / 2**epoch)
    for batch in engine.batches(make_loader()):
        engine.update(batch)
        engine.end_epoch()
    assert (engine.step, engine.epoch, engine.batch) == (5, 3, 0)


def test_misuse_is_named():
    model = make_model()
    engine = abreast.Engine(model, make_sgd(model), loss_of)
    with pytest.raises(DataError, match=r"batch\[0\] was computed.*detach"):
        engine.update((X * torch.ones((), requires_grad=True), Y))
    with pytest.raises(DataError, match="no samples"):
        engine.update((X[:0], Y[:0]))
    with pytest.raises(TypeError, match="only the latest"):
        engine.update(list(engine.batches(make_loader()))[0])  # noqa: RUF015
    with pytest.raises(DataError, match="Tokens"):
        abreast.Engine(model, make_sgd(model), loss_of, micro_batch_size=Tokens(8, lengths=len)).update((X, Y))


def test_an_optimizer_of_another_model_is_refused_beside_a_right_one():
    model = make_model()
    other = copy.deepcopy(model)
    clones = [each.detach().clone().requires_grad_() for each in model.parameters()]
    for wrong in (other.parameters(), [other[0].bias], clones, other[0].state_dict().values()):
        optimizers = {"right": make_sgd(model), "wrong": torch.optim.SGD(list(wrong), 0.1)}
        with pytest.raises(SetupError, match="'wrong' holds none of the model's parameters"):
            abreast.Engine(model, optimizers, lambda _, batch: loss_of(other, batch))


def test_the_first_step_feeds_the_metrics_once_in_any_order_and_other_names_are_refused():
    nets = {"a": make_model(), "b": make_model()}
    steps = {name: lambda nets, batch, name=name: with_preds(nets[name], batch) for name in nets}
    optimizers = {name: make_sgd(net) for name, net in nets.items()}
    engine = abreast.Engine(nets, optimizers, steps, metrics={"count": lambda preds, target: len(target)})
    for batch in engine.batches([(X, Y)]):
        for name in "baa":
            engine.update(batch, name)
    assert engine.epoch_values()["count"] == len(Y)
    assert engine.backward((X, Y), "b").loss == pytest.approx(loss_of(nets["b"], (X, Y)).item(), abs=1e-9)
    with pytest.raises(SetupError, match=r"no step named 'c'. Its steps are \['a', 'b'\]"):
        engine.update((X, Y), "c")
    with pytest.raises(SetupError, match=r"engine.update\(batch, 'a'\)"):
        engine.update((X, Y), steps["a"])


class ByEpoch:
    def __init__(self, optimizer):
        self.step, self.state_dict = lambda epoch: None, dict


@pytest.mark.filterwarnings("error::abreast.errors.AbreastWarning")
@pytest.mark.parametrize(
    ("schedule", "call"),
    [
        (lambda optimizer: PerEpoch(halving(optimizer)), "end_epoch"),
        (ByEpoch, "end_epoch"),
        (lambda optimizer: OnMetric(torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)), "observe"),
    ],
)
def test_a_scheduler_that_never_moved_is_warned_of_at_the_close(schedule, call):
    def updated():
        optimizer = make_sgd(model := make_model())
        (engine := abreast.Engine(model, optimizer, loss_of, scheduler=schedule(optimizer))).update((X, Y))
        return engine

    engine = updated()
    engine.end_epoch(), engine.observe({"val_loss": 1.0}), engine.close()
    engine = updated()
    with pytest.warns(AbreastWarning, match=rf"never moved.*engine.{call}\("):
        engine.close()


def test_updates_share_one_watching_thread_which_ends_at_the_close_or_when_they_stop(monkeypatch):
    def watchers():
        return [thread for thread in threading.enumerate() if thread.name == "abreast sentinel"]

    def step(model, batch):
        seen.update(watchers())
        return loss_of(model, batch)

    seen, model = set(), make_model()
    engine = abreast.Engine(model, make_sgd(model), step)
    monkeypatch.setattr(sentinel, "PERIOD", 0.02)
    monkeypatch.setattr(sentinel, "LINGER", 600)
    for _ in range(3):
        engine.update((X, Y))
    assert len(seen) == 1
    monkeypatch.setattr(sentinel, "LINGER", 0)
    wait_for(lambda: not watchers())
    monkeypatch.setattr(sentinel, "LINGER", 600)
    engine.update((X, Y))
    engine.close()
    assert len(seen) == 2 and not watchers()


@pytest.mark.parametrize("batch", [list(zip(X, Y, strict=True)), {"x": X, "beta": 0.4}], ids=["samples", "number"])
def test_a_batch_that_cannot_be_cut_gets_advice_for_own_batches(batch):
    model = make_model()
    with pytest.raises(DataError, match=r"default_collate.*partial") as caught:
        abreast.Engine(model, make_sgd(model), loss_of, micro_batch_size=2).update(batch)
    assert "DataLoader" not in str(caught.value)
