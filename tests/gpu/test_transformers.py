"""A real model, with attention, a padding mask, tied weights and recomputed layers."""

import copy

import pytest
import torch

from abreast import BatchLoss, Output
from tests.reference import make_sgd, plain_loop
from tests.support.accelerator import DTYPE, assert_same_weights, trainer_on


def loss_of(model, batch):
    tokens, real = batch
    logits = model(tokens, attention_mask=real.long(), use_cache=False).logits[:, :-1]
    return torch.nn.functional.cross_entropy(logits.mT, tokens.masked_fill(~real, -100)[:, 1:])


def step(model, batch):
    return Output(loss_of(model, batch), weight=batch[1][:, 1:].sum())


def check(devices):
    transformers = pytest.importorskip("transformers", "5.27")
    torch.manual_seed(0)
    dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    config = transformers.GPT2Config(vocab_size=20, n_positions=6, n_embd=8, n_layer=1, n_head=2, **dropout)
    model = transformers.GPT2LMHeadModel(config).to(DTYPE)
    expected = copy.deepcopy(model)
    model.activation_checkpointing_enable()
    batches = [(torch.randint(20, (5, 6)), torch.arange(6) < torch.randint(2, 7, (5, 1))) for _ in range(3)]
    trainer_on(devices, model, make_sgd(model), step, micro_batch_size=2).fit(batches)
    plain_loop(expected, make_sgd(expected), batches, loss=loss_of)
    assert_same_weights(model, expected)


def test_gpt2_on_one_device_equals_the_plain_loop(device):
    check(device)


def test_gpt2_on_two_ranks_equals_the_plain_loop(pair):
    check(pair)


@pytest.mark.backend
@pytest.mark.parametrize("has_run", [False, True])
def test_a_mixture_of_experts_keeps_its_router_loss_in_workers(has_run):
    transformers = pytest.importorskip("transformers", "5.27")
    from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

    def of(losses, routers):
        return losses.mean() + load_balancing_loss_func(routers, 4, 2)

    def values(model, tokens):
        out = model(tokens, output_router_logits=True, use_cache=False)
        return torch.nn.functional.cross_entropy(out.logits.mT, tokens, reduction="none"), tuple(out.router_logits)

    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(vocab_size=20, num_hidden_layers=2, num_local_experts=4, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager").double()
    expected, batches = copy.deepcopy(model), [torch.randint(20, (5, 6)) for _ in range(2)]
    if has_run:
        values(model, batches[0])
    trainer_on(2, model, make_sgd(model), lambda m, x: BatchLoss(of, *values(m, x)), micro_batch_size=2).fit(batches)
    plain_loop(expected, make_sgd(expected), batches, loss=lambda m, x: of(*values(m, x)))
    assert_same_weights(model, expected, 1e-9)
