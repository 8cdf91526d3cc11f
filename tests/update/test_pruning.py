"""A step computes no gradients for parameters that only other steps' optimizers hold."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import abreast
from tests.reference import assert_same_weights, make_model
from tests.update.stateful import make_batches


def build(*middle):
    critic = nn.Sequential(nn.Linear(3, 5).double(), make_model(*middle, seed=1))
    nn.init.eye_(critic[0].weight)
    nn.init.zeros_(critic[0].bias)
    return nn.ModuleDict({"critic": critic, "generator": make_model()})


def optimizers_of(nets, shares=False):
    """With `shares`, the generator's also holds a layer of the critic. Unfused, they give the plain loop's bits."""
    held = {name: list(net.parameters()) for name, net in nets.items()}
    held["generator"] += nets["critic"][0].parameters() if shares else []
    return {name: torch.optim.SGD(parameters, 0.1, foreach=False) for name, parameters in held.items()}


def fooling(nets, batch):
    return F.softplus(-nets["critic"](nets["generator"](batch[0]))).mean()


def judging(nets, batch):
    """With a gradient penalty, and with no `detach`."""
    real = batch[0][:, :3].clone().requires_grad_()
    (slope,) = torch.autograd.grad(nets["critic"](real).sum(), real, create_graph=True)
    return slope.square().mean() - fooling(nets, batch)


def unrolled(nets, batch):
    weights = dict(nets["critic"].named_parameters())
    slopes = torch.autograd.grad(-fooling(nets, batch), list(weights.values()), create_graph=True)
    ahead = {name: weight - 0.1 * slope for (name, weight), slope in zip(weights.items(), slopes, strict=True)}
    return torch.func.functional_call(nets["critic"], ahead, nets["generator"](batch[0])).mean()


def checkpointed(reentrant, nets, batch):
    """Under reentrant checkpointing, no leaf of the graph is the generator's."""
    source = nets["critic"](batch[0][:, :3]).repeat(1, 2)[:, :5]
    fake = checkpoint(nets["generator"], source, use_reentrant=reentrant)
    return nets["critic"](fake).mean() + batch[0].clone().requires_grad_().mean()


def plain_gan(nets, optimizers, steps, pruned=False):
    for batch in make_batches():
        for name, optimizer in optimizers.items():
            nets.zero_grad()
            steps[name](nets, batch).backward(inputs=list(nets[name].parameters()) if pruned else None)
            optimizer.step()
    return nets


def trained(nets, optimizers, steps, **options):
    options = options if abreast.comm.current() else {"devices": 1, **options}
    engine = abreast.Engine(dict(nets), optimizers, steps, **options)
    for batch in engine.batches(make_batches()):
        engine.update(batch)
    given = {name for name, parameter in nets.named_parameters() if parameter.grad is not None}
    engine.close()
    return {name.partition(".")[0] for name in given}


STEPS = {"critic": judging, "generator": fooling}


def test_a_gan_does_the_work_of_a_loop_that_asks_only_for_each_optimizers_gradients():
    def operations(loop, **options):
        nets = build()
        with FlopCounterMode(display=False) as counter:
            loop(nets, optimizers_of(nets), {"critic": lambda *each: -fooling(*each), "generator": fooling}, **options)
        return counter.get_total_flops()

    assert operations(trained) == operations(plain_gan, pruned=True) < operations(plain_gan)


@pytest.mark.parametrize(
    "step", [fooling, unrolled, functools.partial(checkpointed, True), functools.partial(checkpointed, False)]
)
@pytest.mark.parametrize("shares", [False, True])
def test_the_weights_have_the_plain_loops_bits(step, shares):
    nets, expected, steps = build(), build(), {**STEPS, "generator": step}
    trained(nets, optimizers_of(nets, shares), steps)
    assert_same_weights(nets, plain_gan(expected, optimizers_of(expected, shares), steps), 0)


def test_a_hook_on_the_critic_is_still_called_in_the_generators_step():
    nets, calls = build(), []
    nets["critic"][0].weight.register_hook(calls.append)
    assert trained(nets, optimizers_of(nets), STEPS) == {"critic", "generator"}
    assert len(calls) == 2 * len(make_batches())


def test_backward_gives_every_gradient():
    nets = build()
    engine = abreast.Engine(nets, optimizers_of(nets), STEPS, devices=1)
    engine.backward(next(engine.batches(make_batches())), fooling)
    assert all(parameter.grad is not None for parameter in nets.parameters())
    engine.close()


def test_half_copies_give_the_bits_of_a_whole_backward_pass():
    def whole(nets, batch):
        return abreast.BatchLoss(lambda scores: scores.mean(), nets["critic"](nets["generator"](batch[0].float())))

    def weights(**options):
        nets = build(nn.BatchNorm1d(8)).float()
        steps = {"critic": whole, "generator": lambda nets, batch: fooling(nets, [batch[0].float()])}
        return trained(nets, optimizers_of(nets), steps, precision="bf16-master", micro_batch_size=4, **options), nets

    (given, nets), (_, expected) = weights(), weights(backward=lambda loss, *_: loss.backward())
    assert given == {"generator"}
    assert_same_weights(nets, expected, 0)


def on_two_ranks():
    for strategy, middle in ("ddp", []), ("torch-ddp", []), ("ddp", [nn.BatchNorm1d(8)]):
        steps = {"critic": lambda *each: -fooling(*each), "generator": fooling} if middle else STEPS
        expected = copy.deepcopy(nets := build(*middle))
        given = trained(abreast.sync_batchnorm(nets), optimizers_of(nets), steps, strategy=strategy)
        assert middle or given == {"generator"}, strategy
        assert_same_weights(nets, plain_gan(expected, optimizers_of(expected), steps))


def test_across_ranks():
    abreast.launch(on_two_ranks, devices=2, timeout=60)
