"""transformers and peft models that are given as instances train in workers as in a plain loop."""

import copy
import functools

import pytest
import torch

import abreast

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.backend

SIZES = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2}
BATCHES = [torch.randint(32, (4, 6), generator=torch.Generator().manual_seed(seed)) for seed in range(2)]


def dense(**options):
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, **HEADS, **options))


def experts():
    options = {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 0.5}
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(**SIZES, **HEADS, **options))


def encoder_decoder():
    options = {"num_layers": 1, "num_heads": 2, "dropout_rate": 0.0, "decoder_start_token_id": 0}
    return transformers.T5ForConditionalGeneration(
        transformers.T5Config(vocab_size=32, d_model=16, d_kv=8, d_ff=16, **options)
    )


def lora():
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(dense(), peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))


def loss_of(model, tokens):
    output = model(input_ids=tokens, labels=tokens, output_hidden_states=True)
    states = output.decoder_hidden_states if model.config.is_encoder_decoder else output.hidden_states
    return output.loss + states[1].square().mean()


def step(models, tokens):
    return sum(loss_of(model, tokens) for model in models.values())


def assert_trains_as_in_a_plain_loop(models):
    """The loop takes the same two pieces, since the router loss mixes samples."""
    models = torch.nn.ModuleDict(models)
    plain = copy.deepcopy(models)
    optimizer = torch.optim.SGD(models.parameters(), lr=0.1)
    abreast.Trainer(models, optimizer, step, devices=["cpu"] * 2, progress=False, timeout=120).fit(BATCHES)
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.1)
    for tokens in BATCHES:
        optimizer.zero_grad()
        for piece in tokens.chunk(2):
            (step(plain, piece) / 2).backward()
        optimizer.step()
    torch.testing.assert_close(models.state_dict(), plain.state_dict())


def test_models_before_and_after_a_forward_pass():
    torch.manual_seed(0)
    builders = (dense, experts, encoder_decoder, lora)
    models = {f"{build.__name__} {when}": build() for build in builders for when in ("new", "used")}
    for build in builders:
        loss_of(models[f"{build.__name__} used"], BATCHES[0])
    assert_trains_as_in_a_plain_loop(models)


class Cubed(torch.nn.Module):
    def forward(self, x):
        return x**3


def test_patches_and_registered_functions(monkeypatch):
    from transformers.activations import ACT2FN
    from transformers.models.llama import modeling_llama as llama

    forward, norm, eager = llama.LlamaMLP.forward, llama.LlamaRMSNorm, llama.eager_attention_forward

    class Norm(norm):
        def forward(self, x):
            return super().forward(x) + 0.1

    def attention(module, query, *arguments, **options):
        return eager(module, 50 * query, *arguments, **options)

    monkeypatch.setattr(llama.LlamaMLP, "forward", functools.wraps(forward)(lambda self, x: 9 * forward(self, x)))
    monkeypatch.setattr(llama, "LlamaRMSNorm", Norm)
    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "sharp", attention)
    ACT2FN["cubed"] = Cubed

    def build():
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model("llama", hidden_act="cubed", **SIZES, **HEADS)
        return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="sharp")

    try:
        assert_trains_as_in_a_plain_loop({"instance": build()})
        built = abreast.launch(lambda: loss_of(build(), BATCHES[0]).item(), devices=["cpu"] * 2, timeout=120)
        assert built == pytest.approx([loss_of(build(), BATCHES[0]).item()] * 2)
    finally:
        del ACT2FN["cubed"]
