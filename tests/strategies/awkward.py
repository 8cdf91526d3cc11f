"""Models and steps that PyTorch's wrappers do not expect. Each case takes a strategy and runs on three ranks."""

import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import abreast
from tests.reference import assert_same_weights, loss_of, make_loader, make_sgd, plain_loop


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)

    def forward(self, x):
        return self.linear(x.tanh())


class Net(nn.Module):
    """The tests shard each Block on its own."""

    def __init__(self):
        super().__init__()
        self.stem, self.blocks = nn.Linear(5, 8), nn.ModuleList([Block(), Block()])
        self.heads = nn.ModuleList(nn.Linear(8, 3) for _ in range(4))
        self.temperature = nn.Parameter(torch.tensor(1.5))

    def reset_parameters(self):
        self.temperature.fill_(1.5)

    def encode(self, x):
        return self.blocks[1](self.blocks[0](self.stem(x)))

    def forward(self, x):
        return self.heads[0](self.encode(x)) / self.temperature


def make_net(seed=0):
    torch.manual_seed(seed)
    return Net().double()


def trainer_of(model, optimizer, step, strategy, **options):
    return abreast.Trainer(model, optimizer, step, strategy=strategy, progress=False, timeout=60, **options)


def assert_parity(strategy, step, reference=None, model=None, loader=None, **options):
    """The last of the batches has one sample, so two ranks run fillers."""
    model, loader = model or make_net(), loader or make_loader(19, 6)
    expected = copy.deepcopy(model)
    trainer_of(model, make_sgd(model, weight_decay=0.1), step, strategy, **options).fit(loader)
    plain_loop(expected, make_sgd(expected, weight_decay=0.1), loader, loss=reference or step)
    assert_same_weights(model, expected)


def another_head_on_each_rank_and_one_never_used(strategy):
    def step(model, batch):
        return F.cross_entropy(model.heads[abreast.position().piece](model.encode(batch[0])), batch[1])

    def reference(model, batch):
        pieces = zip(model.heads, model.encode(batch[0]).split(2), strict=False)
        return F.cross_entropy(torch.cat([head(features) for head, features in pieces]), batch[1])

    assert_parity(strategy, step, reference)


def a_filler_or_a_discarded_piece_with_nan_adds_nothing(strategy):
    def step(model, batch):
        at = abreast.position()
        bad = at.filler or at.piece == 1
        return abreast.Output(loss_of(model, (batch[0] * (torch.nan if bad else 1), batch[1])), weight=at.piece != 1)

    assert_parity(strategy, step, _without_the_second_piece)


def _without_the_second_piece(model, batch):
    return loss_of(model, [torch.cat([values[:2], values[4:]]) for values in batch])


def a_step_may_return_none_before_or_halfway_through_the_model(strategy):
    def step(model, batch):
        at = abreast.position()
        if at.piece == 1 and at.step == 1:
            model.blocks[0](model.stem(batch[0]))
        return None if at.piece == 1 else loss_of(model, batch)

    assert_parity(strategy, step, _without_the_second_piece)


def a_gather_and_synced_statistics_with_fillers_and_a_discarded_piece(strategy):
    def loss(model, batch, gather, wanted):
        features = model.blocks[0](model.norm(model.stem(batch[0])))
        logits = model.heads[0](model.blocks[1](features + gather(features).mean(0)))
        return (F.cross_entropy(logits, batch[1], reduction="none") * wanted).sum() / wanted.sum()

    def step(model, batch):
        wanted = torch.full((len(batch[1]),), float(abreast.position().piece != 1))
        return abreast.Output(loss(model, batch, abreast.world().all_gather, wanted), weight=wanted.sum())

    def reference(model, batch):
        return loss(model, batch, lambda features: features, torch.tensor([1.0, 1, 0, 0, 1, 1]))

    def short_reference(model, batch):
        return reference(model, batch) if len(batch[1]) == 6 else loss(model, batch, lambda x: x, torch.tensor([1, 0]))

    model, expected, loader = make_net(), make_net(), make_loader(14, 6)
    model.norm, expected.norm = nn.BatchNorm1d(8).double(), nn.BatchNorm1d(8).double()
    trainer_of(abreast.sync_batchnorm(model), make_sgd(model), step, strategy).fit(loader)
    plain_loop(expected, make_sgd(expected), loader, loss=short_reference)
    assert_same_weights(model, expected)


def weights_tied_across_modules_stay_tied(strategy):
    model = make_net()
    model.blocks[1].linear.weight = model.blocks[0].linear.weight
    model.blocks[0].linear.bias = model.stem.bias
    assert_parity(strategy, loss_of, model=model)
    assert model.blocks[1].linear.weight is model.blocks[0].linear.weight


def modules_run_twice_or_under_activation_checkpointing(strategy):
    for reentrant in (False, True):

        def step(model, batch, reentrant=reentrant):
            features = model.stem(batch[0])
            for block in (*model.blocks, model.blocks[0]):
                features = checkpoint(block, features, use_reentrant=reentrant)
            return F.cross_entropy(model.heads[0](features), batch[1])

        assert_parity(strategy, step)
    assert_parity(strategy, lambda model, batch: loss_of(model, batch) + model(-batch[0]).square().mean())


def an_output_that_is_a_view_may_be_changed_in_place(strategy):
    def step(model, batch):
        features = model.blocks[0](model.stem(batch[0])[:, None].expand(-1, 2, -1).contiguous()).relu_()
        return F.cross_entropy(model.heads[0](features.mean(1)), batch[1])

    assert_parity(strategy, step)


def layers_are_frozen_and_thawed_during_the_run(strategy):
    def switch(model, thawed):
        model.blocks[0].requires_grad_(thawed)
        model.blocks[1].linear.bias.requires_grad_(not thawed)
        model.temperature.requires_grad_(thawed)

    class Switch(abreast.callbacks.Callback):
        def on_epoch_end(self, run):
            switch(run.model, True)

    model, expected, loader = make_net(), make_net(), make_loader(13, 6)
    switch(model, False)
    optimizer, its_optimizer = make_sgd(model, weight_decay=0.1), make_sgd(expected, weight_decay=0.1)
    trainer_of(model, optimizer, loss_of, strategy, callbacks=[Switch()]).fit(loader, epochs=2)
    for thawed in (False, True):
        switch(expected, thawed)
        plain_loop(expected, its_optimizer, loader)
    assert_same_weights(model, expected)
    assert [p.requires_grad for p in model.parameters()] == [p.requires_grad for p in expected.parameters()]


def a_parameter_that_only_the_optimizer_holds_is_trained_and_clipped(strategy):
    results = []
    for plain in (False, True):
        model, offset = make_net(), nn.Parameter(torch.zeros(3, dtype=torch.float64))
        optimizer = torch.optim.SGD([*model.parameters(), offset], 0.1, 0.9)

        def step(model, batch, offset=offset):
            return F.cross_entropy(model(batch[0]) + offset, batch[1])

        if plain:
            model.offset = offset
            plain_loop(model, optimizer, make_loader(19, 6), loss=step, clip=0.2)
        else:
            trainer_of(model, optimizer, step, strategy, clip=0.2).fit(make_loader(19, 6))
        results.append({**model.state_dict(), "offset": offset.detach()})
    assert_same_weights(*results)


def a_dict_of_modules_with_one_optimizer(strategy):
    def step(models, batch):
        return F.cross_entropy(models["head"](models["body"].encode(batch[0])), batch[1])

    def build():
        return {"body": make_net(), "head": nn.Linear(8, 3).double(), "frozen": nn.Linear(1, 1).requires_grad_(False)}

    models, expected = build(), nn.ModuleDict(build())
    trainer_of(models, make_sgd(nn.ModuleDict(models)), step, strategy).fit(make_loader(19, 6))
    plain_loop(expected, make_sgd(expected), make_loader(19, 6), loss=step)
    assert_same_weights(nn.ModuleDict(models), expected)


def every_rank_starts_from_the_state_of_rank_0(strategy):
    def build(seed):
        model = make_net(seed)
        optimizer = make_sgd(model)
        plain_loop(model, optimizer, make_loader(6, 6))
        return model, optimizer

    (model, optimizer), (expected, its_optimizer) = build(abreast.world().rank), build(0)
    trainer_of(model, optimizer, loss_of, strategy).fit(make_loader(12, 6))
    plain_loop(expected, its_optimizer, make_loader(12, 6))
    assert_same_weights(model, expected)


def a_compiled_model_and_a_backward_of_ones_own(strategy):
    assert_parity(strategy, loss_of, compile={"backend": "eager"}, loader=make_loader(12, 6))
    assert_parity(strategy, loss_of, backward=lambda loss, name, last: loss.backward())


CASES = [
    another_head_on_each_rank_and_one_never_used,
    a_filler_or_a_discarded_piece_with_nan_adds_nothing,
    a_step_may_return_none_before_or_halfway_through_the_model,
    a_gather_and_synced_statistics_with_fillers_and_a_discarded_piece,
    weights_tied_across_modules_stay_tied,
    modules_run_twice_or_under_activation_checkpointing,
    an_output_that_is_a_view_may_be_changed_in_place,
    layers_are_frozen_and_thawed_during_the_run,
    a_parameter_that_only_the_optimizer_holds_is_trained_and_clipped,
    a_dict_of_modules_with_one_optimizer,
    every_rank_starts_from_the_state_of_rank_0,
    a_compiled_model_and_a_backward_of_ones_own,
]
