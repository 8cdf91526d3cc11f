"""Rules 3 and 7: pieces are weighted, and what no piece used stays untouched."""

import gc

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import abreast
from abreast.errors import SetupError
from abreast.strategies import DDP
from tests.reference import assert_same_weights, loss_of, make_loader, make_model, make_sgd, plain_loop
from tests.support.training import Records, each_layout, few_layouts, fit

# The second exchanges several buckets during the backward pass.
transports = pytest.mark.parametrize(
    "options",
    [{"layout": (1, 3)}, {"layout": (2, 3)}, {"layout": (3, None), "strategy": DDP(transport="torch", bucket_mb=1e-5)}],
    ids=["alone", "shm", "gloo"],
)


def token_data():
    generator = torch.Generator().manual_seed(0)
    x, y = torch.randn(3, 100, 5, generator=generator).double(), torch.randint(3, (3, 100), generator=generator)
    y[0, 10:], y[1] = -100, -100
    return DataLoader(TensorDataset(x, y), batch_size=3)


def token_loss(model, batch):
    return F.cross_entropy(model(batch[0]).flatten(0, 1), batch[1].flatten())


def token_step(model, batch):
    return abreast.Output(token_loss(model, batch), weight=(batch[1] != -100).sum())


@pytest.mark.parametrize("layout", [(1, None), (1, 1), (2, None), (3, None)])
def test_sequences_of_10_none_and_100_tokens_give_the_gradient_over_110(layout):
    model, expected = make_model(), make_model()
    losses = plain_loop(expected, make_sgd(expected), token_data(), 2, token_loss)
    trainer = fit(model, step=token_step, layout=layout, data=token_data())
    assert_same_weights(model, expected)
    assert trainer.history["loss"] == pytest.approx(losses, abs=1e-12)
    assert trainer.evaluate(token_data())["loss"] == pytest.approx(
        token_loss(expected, token_data().dataset.tensors).item()
    )


@each_layout
def test_class_weighted_cross_entropy(layout):
    weights = torch.tensor([0.1, 1.0, 5.0], dtype=torch.float64)

    def loss(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1], weight=weights)

    model, expected = make_model(), make_model()
    plain_loop(expected, make_sgd(expected), make_loader(), 2, loss)
    fit(model, step=lambda m, batch: abreast.Output(loss(m, batch), weight=weights[batch[1]].sum()), layout=layout)
    assert_same_weights(model, expected)


@few_layouts
@pytest.mark.parametrize("nothing", [lambda loss: None, lambda loss: abreast.Output(loss * torch.nan, weight=0)])
def test_a_total_weight_of_0_skips_the_step_and_is_no_fault(layout, nothing):
    def step(model, batch):
        loss = loss_of(model, batch)
        return nothing(loss) if abreast.position().step in (1, 2) else loss

    model, expected, batches = make_model(), make_model(), list(make_loader())
    optimizer = make_sgd(model)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 100)
    fit(model, optimizer, step, layout, epochs=1, scheduler=scheduler, max_skips=0)
    plain_loop(expected, make_sgd(expected), [batches[0], *batches[3:]])
    assert_same_weights(model, expected)
    assert scheduler.last_epoch == 3


def test_a_piece_that_returns_none_is_left_out():
    model, expected = make_model(), make_model()
    fit(
        model,
        step=lambda m, b: None if abreast.position().piece == 0 else loss_of(m, b),
        layout=(2, None),
        data=make_loader(32),
    )
    plain_loop(expected, make_sgd(expected), [(x[4:], y[4:]) for x, y in make_loader(32)], 2)
    assert_same_weights(model, expected)


@transports
def test_a_head_for_each_piece_and_one_never_used_under_weight_decay(options):
    def build():
        return {name: make_model(seed=seed) for seed, name in enumerate(["left", "right", "unused"])}

    def loss(heads, batch):
        x, y, left = batch
        parts = [(heads[name], rows) for name, rows in (("left", left), ("right", ~left)) if rows.any()]
        return sum(F.cross_entropy(head(x[rows]), y[rows], reduction="sum") for head, rows in parts) / len(x)

    data = DataLoader(TensorDataset(*make_loader(18).dataset.tensors, torch.arange(18) % 12 < 3), batch_size=6)
    heads, expected = build(), nn.ModuleDict(build())
    plain_loop(expected, make_sgd(expected, weight_decay=0.1), data, 2, loss)
    fit(heads, make_sgd(nn.ModuleDict(heads), weight_decay=0.1), loss, data=data, **options)
    assert_same_weights(nn.ModuleDict(heads), expected)
    assert_same_weights(heads["unused"], build()["unused"], 0)


@transports
@pytest.mark.parametrize("where", ["callback", "step"])
def test_layers_frozen_and_thawed_mid_run(options, where):
    def set_frozen(model, step):
        model[0].requires_grad_(step not in (0, 1, 5, 6, 9))

    class Freezer(abreast.callbacks.Callback):
        def on_step_start(self, run):
            set_frozen(run.model, run.step)

    def step(model, batch):
        if where == "step":
            set_frozen(model, abreast.position().step)
        return loss_of(model, batch)

    model, expected, counter = make_model(), make_model(), iter(range(10))
    plain_loop(
        expected, make_sgd(expected), make_loader(), 2, lambda m, b: set_frozen(m, next(counter)) or loss_of(m, b)
    )
    fit(model, step=step, callbacks=[Freezer()] if where == "callback" else [], **options)
    assert_same_weights(model, expected)
    assert not model[0].weight.requires_grad


def test_a_parameter_group_added_mid_run_comes_back():
    class Adder(abreast.callbacks.Callback):
        def on_epoch_start(self, run):
            if run.epoch == 1:
                run.engine.optimizers[""].add_param_group({"params": run.model[0].parameters(), "lr": 0.01})

    model, expected = make_model(), make_model()
    optimizer, its_optimizer = make_sgd(model[2]), make_sgd(expected[2])
    fit(model, optimizer, layout=(2, None), callbacks=[Adder()])
    plain_loop(expected, its_optimizer, make_loader())
    its_optimizer.add_param_group({"params": expected[0].parameters(), "lr": 0.01})
    plain_loop(expected, its_optimizer, make_loader())
    assert_same_weights(model, expected)
    assert [group["lr"] for group in optimizer.param_groups] == [0.1, 0.01]


class Words(nn.Module):
    def __init__(self, kind):
        super().__init__()
        torch.manual_seed(0)
        self.kind = kind
        self.embedding, self.middle, self.head = (
            nn.Embedding(9, 4, sparse="sparse" in kind),
            nn.Linear(4, 4),
            nn.Linear(4, 9),
        )
        if "tied" in kind:
            self.head.weight = self.embedding.weight
        self.double()

    def forward(self, words):
        hidden = (
            F.embedding(words, self.embedding.weight, sparse=True)
            if self.kind == "functional"
            else self.embedding(words)
        )
        for _ in range(2):
            reentrant = {"checkpointed": False, "reentrant": True}.get(self.kind)
            hidden = (
                self.middle(hidden) if reentrant is None else checkpoint(self.middle, hidden, use_reentrant=reentrant)
            )
        return self.head(hidden.tanh())


@pytest.mark.parametrize("transport", ["shm", "torch"])
def test_large_gradients_that_move_into_their_bucket_during_backward(transport):
    def loss(model, batch):
        hidden = model[:2](batch[0])
        for _ in range(2):  # the second gradient of this layer comes after the first was taken
            hidden = checkpoint(model[2], hidden, use_reentrant=True)
        return F.cross_entropy(model[3:](hidden), batch[1])

    def build():
        torch.manual_seed(0)
        return make_model(nn.Linear(8, 200), nn.Linear(200, 200), nn.Linear(200, 200), nn.Linear(200, 8))

    model, expected = build(), build()
    plain_loop(expected, make_sgd(expected), make_loader(), 2, loss)
    fit(model, step=loss, layout=(2, 3), strategy=DDP(transport=transport, bucket_mb=0.1))
    assert_same_weights(model, expected)


@transports
def test_tied_sparse_and_checkpointed_layers(options):
    data = DataLoader(TensorDataset(torch.arange(14) % 7, torch.arange(14) % 9), batch_size=6)

    def compare():
        for kind in ["tied", "sparse", "sparse and tied", "functional", "checkpointed", "reentrant"]:
            model, expected = Words(kind), Words(kind)
            plain_loop(expected, make_sgd(expected), data, 2)
            fit(model, data=data, **options)
            assert_same_weights(model, expected)
            assert (model.head.weight is model.embedding.weight) == ("tied" in kind)
        model, expected = Words("sparse"), Words("sparse")
        plain_loop(expected, torch.optim.SparseAdam(expected.embedding.parameters()), data, 2)
        fit(model, torch.optim.SparseAdam(model.embedding.parameters()), data=data, **options)
        assert_same_weights(model, expected)

    abreast.launch(compare, devices=options["layout"][0])


def test_lazy_modules_start_from_the_same_weights_on_any_number_of_processes():
    def trained(layout, lr):
        model = nn.Sequential(nn.LazyLinear(8, dtype=torch.float64), nn.Tanh(), nn.LazyLinear(3, dtype=torch.float64))
        fit(model, make_sgd(model, lr=lr), layout=layout)
        return model

    expected = trained((1, None), lr=0.0)
    plain_loop(expected, make_sgd(expected), make_loader(), 2)
    assert_same_weights(trained((1, None), 0.1), expected)
    assert_same_weights(trained((3, 2), 0.1), expected)


def test_lazy_modules_that_only_a_later_step_runs_do_too_also_after_a_resume(tmp_path):
    def trained(devices, *stops, names="ab", **options):
        steps = {name: lambda model, batch, name=name: loss_of(model[name], batch) for name in names}
        for stop in stops:
            model = nn.ModuleDict({name: nn.LazyLinear(3, dtype=torch.float64) for name in "ab"})
            optimizers = (
                {"a": make_sgd(model["a"]), "b": make_sgd(model["b"])} if names == "ab" else {"a": make_sgd(model)}
            )
            trainer = abreast.Trainer(model, optimizers, steps, devices=devices, seed=0, progress=False, **options)
            trainer.fit(make_loader(), steps=stop, resume=stop != stops[0])
        return model

    expected = trained(1, 4, every={"b": 3})
    assert_same_weights(trained(2, 2, 4, every={"b": 3}, run_dir=tmp_path), expected)
    with pytest.raises(SetupError, match=r"'b.weight' has no shape.*Call its layer once"):
        trained(2, 1, names="a")


def test_a_parameter_that_only_the_optimizer_holds_is_trained():
    def build():
        model, temperature = make_model(), nn.Parameter(torch.tensor(2.0, dtype=torch.float64))
        optimizer = torch.optim.SGD([*model.parameters(), temperature], lr=0.1)
        return model, temperature, optimizer, lambda m, b: F.cross_entropy(m(b[0]) / temperature, b[1])

    model, temperature, optimizer, loss = build()
    fit(model, optimizer, loss, (2, None))
    expected, its_temperature, optimizer, loss = build()
    plain_loop(expected, optimizer, make_loader(), 2, loss)
    assert temperature.item() == pytest.approx(its_temperature.item(), abs=1e-9)


@pytest.mark.parametrize("devices", [1, 2, 3])
def test_a_linear_schedule_gives_the_same_12_rates(devices):
    model, records = make_model(), Records()
    optimizer = make_sgd(model)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: 1 - done / 12)
    fit(model, optimizer, layout=(devices, 2), steps=12, scheduler=scheduler, callbacks=[records])
    assert records.column("lr") == pytest.approx([0.1 * (1 - done / 12) for done in range(12)])


def test_four_pieces_make_one_exchange_one_clip_and_one_scheduler_step():
    def count():
        calls, original = [], abreast.comm.sum_in_place
        abreast.comm.sum_in_place = lambda *args, **kwargs: calls.append("exchange") or original(*args, **kwargs)
        model = make_model()
        optimizer = make_sgd(model)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        fit(model, optimizer, layout=(2, 2), steps=3, scheduler=scheduler, clip=lambda _: calls.append("clip"))
        return calls, scheduler.last_epoch

    assert abreast.launch(count, devices=2) == [(["exchange", "clip"] * 3, 3)] * 2


def test_logs_are_matched_by_name_whatever_their_order_or_rank():
    def step(model, batch):
        logs = {"a": 1.0, "b": torch.tensor(2.0)} if abreast.position().piece == 0 else {"c": 7, "b": 4.0, "a": 3.0}
        return abreast.Output(loss_of(model, batch), logs=logs)

    records = Records()
    (row,) = fit(
        make_model(),
        step=step,
        layout=(2, None),
        data=make_loader(16),
        val=make_loader(16),
        epochs=1,
        callbacks=[records],
    ).history
    assert [row[name] for name in ("a", "b", "c", "val_a", "val_b", "val_c")] == [2, 3, 7] * 2
    assert records.column("b") == [3, 3]


def test_rank_0s_weights_and_optimizer_state_are_the_start():
    def build(seed):
        model = make_model(seed=seed)
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01 * (seed + 1))
        plain_loop(model, optimizer, make_loader(), 1 + seed)
        return model, optimizer

    def train():
        model, optimizer = build(abreast.world().rank)
        fit(model, optimizer, layout=("auto", None))
        return model.state_dict()

    expected, optimizer = build(0)
    plain_loop(expected, optimizer, make_loader(), 2)
    for weights in abreast.launch(train, devices=2):
        assert_same_weights(weights, expected)


@pytest.mark.parametrize("transport", ["shm", "torch"])
def test_gradients_are_held_at_most_twice_and_nothing_piles_up(transport):
    def census():
        model, counts = make_model(nn.Linear(8, 1237), nn.Linear(1237, 8)), []

        def count(loss, name, last):
            loss.backward()  # the moment at which most is held
            if last and abreast.position().step in (22, 62):  # shared memory keeps views for each size of exchange
                gc.collect()
                tensors = [thing for thing in gc.get_objects() if type(thing) is torch.Tensor]
                tensors += [parameter.grad for parameter in model.parameters()]
                large = {
                    t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors if t.numel() > 9000
                }
                for parameter in model.parameters():
                    large.pop(parameter.untyped_storage().data_ptr(), None)
                counts.append((len(tensors), sum(large.values())))

        optimizer = make_sgd(model, lr=0.001, momentum=0)
        fit(
            model,
            optimizer,
            layout=(2, 1),
            data=make_loader(32),
            steps=63,
            backward=count,
            strategy=DDP(transport=transport),
        )
        return counts, sum(parameter.nbytes for parameter in model.parameters())

    for (early, late), size in abreast.launch(census, devices=2):
        assert late == early
        assert transport == "shm" or size < late[1] <= 2 * size  # shared memory also maps the peer's buffer
