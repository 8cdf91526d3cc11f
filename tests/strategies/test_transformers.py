"""Pretrained models of the real transformers and peft, which their own `from_pretrained` loads for comparison."""

import contextlib
import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

import abreast
from abreast.callbacks import Callback, Checkpoint
from abreast.errors import AbreastWarning, SetupError
from abreast.strategies import FSDP
from tests.reference import assert_same_weights, make_sgd, plain_loop
from tests.strategies.awkward import trainer_of
from tests.strategies.together import Together

pytestmark = pytest.mark.backend
transformers, peft = pytest.importorskip("transformers", "5.27"), pytest.importorskip("peft")
Auto, together = transformers.AutoModelForCausalLM, Together(devices=4)
SIZES = {"vocab_size": 23, "hidden_size": 16, "intermediate_size": 20, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}
LAYERS = "model.layers.*"


def save(folder, kind="Llama", **options):
    torch.manual_seed(0)
    config = getattr(transformers, f"{kind}Config")(**{**SIZES, **HEADS, "initializer_range": 0.2, **options})
    Auto.from_config(config).save_pretrained(folder, max_shard_size="8KB")
    return folder


def in_float64(model):
    """transformers normalises in float32, whose rounding would hide an error of 1e-9."""
    for parent in list(model.modules()):
        for name, layer in parent.named_children():
            if type(layer).__name__.endswith("RMSNorm"):
                setattr(parent, name, norm := torch.nn.RMSNorm(len(layer.weight), layer.variance_epsilon))
                norm.weight = layer.weight
    return model


def whole(folder, dtype=torch.float64):
    return in_float64(Auto.from_pretrained(folder, dtype=dtype))


def on_meta(folder, dtype=torch.float64):
    with torch.device("meta"):
        return in_float64(Auto.from_config(transformers.AutoConfig.from_pretrained(folder), dtype=dtype))


def with_lora(model, **options):
    return peft.get_peft_model(model, peft.LoraConfig(**{"r": 3, "target_modules": "all-linear", **options}))


def filled(model, folder, **options):
    abreast.Engine(model, strategy=FSDP(weights=folder, **options), seed=0, devices=1).close()
    return model


def make_batches():
    generator = torch.Generator().manual_seed(1)
    tokens = [torch.randint(23, (size, 6), generator=generator) for size in (5, 3, 1)]
    return [(each, torch.arange(6) < torch.randint(2, 7, (len(each), 1), generator=generator)) for each in tokens]


def loss_of(model, batch):
    tokens, real = batch
    logits = model(tokens, attention_mask=real.long()).logits[:, :-1]
    return F.cross_entropy(logits.mT, tokens.masked_fill(~real, -100)[:, 1:])


def step(model, batch):
    return abreast.Output(loss_of(model, batch), weight=batch[1][:, 1:].sum())


def assert_same_logits(model, expected):
    tokens = make_batches()[0][0]
    torch.testing.assert_close(model.eval()(tokens).logits, expected.eval()(tokens).logits, rtol=0, atol=1e-9)


def check_full_training(folder, kind, **mesh):
    base = abreast.world().on_main(save, folder / "base", kind, tie_word_embeddings=True, head_dim=4)
    strategy, expected = FSDP(weights=base, modules=LAYERS, **mesh), whole(base)
    options = {"clip": 0.5, "activation_checkpointing": LAYERS}
    trainer = trainer_of(lambda: on_meta(base), make_sgd, step, strategy, **options)
    with warnings.catch_warnings():
        warnings.simplefilter("error", AbreastWarning)
        trainer.fit(make_batches())
    trainer.export(folder / "tuned")
    plain_loop(expected, make_sgd(expected), make_batches(), loss=loss_of, clip=0.5)
    assert_same_weights(whole(folder / "tuned"), expected)
    assert "lm_head.weight" not in load_file(folder / "tuned/model.safetensors")


@together
def test_llama_on_replicas_equals_the_plain_loop_and_its_export_opens(folder):
    check_full_training(folder, "Llama", replicas=2)


@together
def test_qwen3_under_its_own_plan_equals_the_plain_loop(folder):
    check_full_training(folder, "Qwen3", tensor=2)


@together
def test_lora_with_dropout_under_tensor_parallelism_equals_one_device_and_peft_opens_it(folder):
    base, results = abreast.world().on_main(save, folder / "base"), []
    for name, mesh in (("divided", {"tensor": 2}), ("whole", {})):
        options = {"micro_batch_size": 2, "seed": 0, "callbacks": [Checkpoint(frozen=False)], "run_dir": folder / name}
        for steps in (1, 3):  # a resume, which checks the base on this mesh
            build = lambda: with_lora(on_meta(base), lora_dropout=0.2, modules_to_save=["lm_head"])  # noqa: E731
            trainer = trainer_of(build, make_sgd, step, FSDP(weights=base, modules=LAYERS, **mesh), **options)
            trainer.fit(make_batches(), steps=steps, resume=True)
            mesh = {"replicas": 2} if name == "whole" else mesh
        trainer.export(folder / name / "adapter")
        results.append(peft.PeftModel.from_pretrained(whole(base), folder / name / "adapter"))
    assert_same_weights(*results)
    assert_same_logits(results[1], trainer.model)
    assert all(value.any() for key, value in results[0].state_dict().items() if "lora_B" in key)


@together
def test_generation_from_a_callback(folder):
    class Sampling(Callback):
        def on_fit_start(self, run):
            with pytest.raises(SetupError, match=r"run.engine.predict\(\[batch\], lambda model, batch: model.generate"):
                run.model.generate(**prompts)
            self.tokens = run.engine.predict([prompts], lambda model, batch: model.generate(**batch, max_new_tokens=4))

    base, sampling = abreast.world().on_main(save, folder / "base", eos_token_id=None), Sampling()
    prompts = {"input_ids": make_batches()[1][0], "attention_mask": torch.ones(3, 6, dtype=torch.long)}
    strategy = FSDP(weights=base, modules=LAYERS, tensor=2)
    trainer_of(lambda: on_meta(base), make_sgd, step, strategy, callbacks=[sampling]).fit(make_batches(), steps=1)
    assert torch.equal(sampling.tokens, whole(base).generate(**prompts, max_new_tokens=4))


def test_verify_checks_a_mesh(tmp_path):
    base = save(tmp_path, tie_word_embeddings=True)
    trainer = trainer_of(lambda: on_meta(base), make_sgd, step, FSDP(weights=base, tensor=2), devices=2)
    verdict = trainer.verify(make_batches(), steps=2)
    assert verdict and "gives the same as" in str(verdict)


def test_experts_are_joined_as_transformers_joins_them(tmp_path):
    base = save(tmp_path, "Mixtral", num_local_experts=11)
    assert_same_weights(filled(on_meta(base), base), whole(base), 0)
    (model := on_meta(base)).tp_plan["model.layers.*.mlp.experts.down_proj"] = "packed_rowwise"
    with pytest.raises(SetupError, match="the style 'packed_rowwise'"):
        abreast.Trainer(model, strategy=FSDP(weights=base, tensor=2), devices=2)


def test_a_base_models_file_fills_a_model_with_a_head_and_one_inside_the_users_own(tmp_path):
    config = transformers.GPT2Config(vocab_size=23, n_positions=6, n_embd=8, n_layer=1, n_head=2)
    transformers.GPT2Model(config).save_pretrained(tmp_path)
    with warnings.catch_warnings():
        warnings.simplefilter("error", AbreastWarning)
        model = filled(torch.nn.ModuleDict({"text": on_meta(tmp_path), "new": torch.nn.Linear(1, 1)}), tmp_path)
    assert_same_logits(model["text"], whole(tmp_path))
    with torch.device("meta"):
        classifier = transformers.GPT2ForSequenceClassification(config)
    with pytest.raises(SetupError, match=r"Missing: score.weight\n.*outside"):
        filled(classifier, tmp_path)


@pytest.mark.parametrize("pretrained", [True, False])
def test_adapters_start_as_peft_starts_them(pretrained, tmp_path):
    base = save(tmp_path, hidden_size=256)
    with contextlib.nullcontext() if pretrained else pytest.warns(AbreastWarning, match=r"random values.*weights="):
        model = filled(
            with_lora(on_meta(base), target_modules=["q_proj", "embed_tokens"]), base if pretrained else None
        )
    ours, theirs = model.state_dict(), with_lora(whole(base), target_modules=["q_proj", "embed_tokens"]).state_dict()
    for key in (key for key in theirs if "lora" in key):
        assert ours[key].std().item() == pytest.approx(theirs[key].std().item(), rel=0.15), key
    if pretrained:
        assert_same_logits(model, whole(base))
        assert_same_logits(filled(peft.get_peft_model(on_meta(base), peft.IA3Config()), base), whole(base))


@pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|no-op):UserWarning")
def test_a_saved_adapter_with_a_copy_of_a_tied_head_goes_on_top_of_its_base(tmp_path):
    base, options = save(tmp_path / "base", tie_word_embeddings=True), {"modules_to_save": ["lm_head"]}
    assert_same_logits(filled(with_lora(on_meta(base), **options), base), whole(base))
    trained = with_lora(whole(base), **options)
    plain_loop(trained, make_sgd(trained), make_batches(), loss=loss_of)
    trained.save_pretrained(adapter := tmp_path / "adapter")
    with warnings.catch_warnings():
        warnings.simplefilter("error", AbreastWarning)
        assert_same_weights(filled(with_lora(on_meta(base), **options), [base, adapter]), trained, 0)
    with pytest.warns(AbreastWarning, match=r"starts anew.*weights=\[base folder, adapter folder\]"):
        filled(peft.PeftModel.from_pretrained(on_meta(base), adapter), base)


def test_the_settings_for_generation_are_loaded_and_exported(tmp_path):
    def build():
        (model := on_meta(base)).generation_config.max_new_tokens = 7
        return model

    base, Settings = save(tmp_path / "base"), transformers.GenerationConfig
    Settings(eos_token_id=[2, 5], repetition_penalty=1.5, max_new_tokens=3).save_pretrained(base)
    abreast.Trainer(build, strategy=FSDP(weights=base), devices=2).export(tmp_path / "out")
    found = Settings.from_pretrained(tmp_path / "out")
    assert (found.eos_token_id, found.repetition_penalty, found.max_new_tokens) == ([2, 5], 1.5, 7)


@pytest.mark.parametrize("config", [{"use_dora": True}, {"init_lora_weights": "orthogonal", "r": 2}])
def test_an_adapter_whose_first_values_we_cannot_make_is_refused(config, tmp_path):
    base = save(tmp_path)
    with pytest.raises(SetupError, match="peft could not give it its first values"):
        filled(with_lora(on_meta(base), **config), base)


def test_a_half_base_keeps_its_dtype_and_a_checkpoint_holds_little_more_than_the_adapter(tmp_path):
    def checked_step(model, batch):
        assert model.base_model.model.model.rotary_emb.inv_freq.dtype is torch.float32
        return step(model, batch)

    def build():
        return with_lora(on_meta(base, torch.bfloat16), r=16)

    base, optimizer = save(tmp_path / "base", hidden_size=256, intermediate_size=512), torch.optim.AdamW
    options = {"precision": "bf16-master", "run_dir": tmp_path / "run", "callbacks": [Checkpoint(frozen=False)]}
    strategy = FSDP(weights=base)
    trainer = trainer_of(build, lambda m: optimizer(m.parameters()), checked_step, strategy, devices=2, **options)
    trainer.fit(make_batches())
    parameters = list(trainer.model.parameters())
    assert {(p.requires_grad, p.dtype) for p in parameters} == {(True, torch.float32), (False, torch.bfloat16)}
    size = sum(
        file.stat().st_size for file in (tmp_path / "run/checkpoints/step-00000003").rglob("*") if file.is_file()
    )
    assert size <= 1.2 * 3 * sum(p.nbytes for p in parameters if p.requires_grad)


def test_a_model_in_memory_is_exported_and_what_peft_would_drop_is_named(tmp_path):
    model = whole(save(tmp_path / "base"))
    abreast.Trainer(model).export(tmp_path / "same")
    assert_same_logits(whole(tmp_path / "same"), model)
    adapted = with_lora(copy.deepcopy(model))
    adapted.base_model.model.model.norm.requires_grad_(True)
    with pytest.warns(AbreastWarning, match="trained too: base_model.model.model.norm.weight"):
        abreast.Trainer(adapted).export(tmp_path / "adapter")


def test_too_few_key_heads_are_refused(tmp_path):
    with pytest.raises(SetupError, match=r"the 2 attention head\(s\) of 'model.layers.0.self_attn.k_proj' among 4"):
        abreast.Trainer(on_meta(save(tmp_path)), strategy=FSDP(tensor=4), devices=4)
