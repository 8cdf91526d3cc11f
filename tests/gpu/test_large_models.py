"""A pretrained transformer on a mesh of cards, and with its shards on the host."""

import pytest
import torch

import abreast
from abreast.callbacks import Checkpoint
from abreast.strategies import FSDP
from tests.reference import assert_same_weights, make_sgd, plain_loop
from tests.strategies import awkward
from tests.support.accelerator import make_loader, trainer_on


def fine_tune_with_lora(base, folder):
    """Each step resumes on another mesh. Returns the adapter's first values, and its last."""
    from tests.strategies.test_transformers import LAYERS, make_batches, on_meta, step, with_lora

    def trainer_for(**mesh):
        options = {"run_dir": folder, "callbacks": [Checkpoint(frozen=False)], "activation_checkpointing": LAYERS}
        strategy = FSDP(weights=base, modules=LAYERS, **mesh)
        return trainer_on(
            "auto", lambda: with_lora(on_meta(base)), make_sgd, step, strategy=strategy, clip=0.5, **options
        )

    first = trainer_for().model.state_dict()
    for steps, mesh in enumerate([{"tensor": 2}, {"offload": True}, {"replicas": 2}], 1):
        trainer = trainer_for(**mesh)
        trainer.fit(make_batches(), steps=steps, resume=True)
    trainer.export(folder / "adapter")
    return first


@pytest.mark.gpu(count=2)
def test_lora_on_two_cards_equals_the_plain_loop(tmp_path):
    peft = pytest.importorskip("peft")
    from tests.strategies.test_transformers import loss_of, make_batches, save, whole, with_lora

    base = save(tmp_path / "base", "Qwen3", tie_word_embeddings=True, head_dim=4)
    first, _ = abreast.launch(fine_tune_with_lora, base, tmp_path / "run", devices=["cuda:0", "cuda:1"], timeout=200)
    expected = with_lora(whole(base))
    expected.load_state_dict(first)
    plain_loop(expected, make_sgd(expected), make_batches(), loss=loss_of, clip=0.5)
    # The rotary embedding is computed in float32, where a real card rounds unlike the CPU.
    assert_same_weights(peft.PeftModel.from_pretrained(whole(base), tmp_path / "run/adapter"), expected, 1e-6)


@pytest.mark.gpu(kind="cuda")
@pytest.mark.parametrize("clip", [0.2, abreast.optim.ClipNorm(0.2, order=1)])
def test_offloaded_shards_and_moments_stay_on_the_host(clip):
    class Places(abreast.callbacks.Callback):
        def on_step_end(self, run):
            weight = run.model.blocks[0].linear.weight
            tensors = weight, weight.grad, run.engine.optimizers[""].state[weight]["exp_avg"]
            self.seen = {tensor.to_local().device.type for tensor in tensors}

    models, places = [awkward.make_net(), awkward.make_net()], Places()
    for model, strategy in zip(models, ("ddp", FSDP(modules=awkward.Block, offload=True)), strict=True):
        optimizer = abreast.optim.SAM(torch.optim.AdamW(model.parameters(), eps=1e-3))
        options = {"strategy": strategy, "clip": clip, "average": abreast.optim.EMA(0.5)}
        trainer = trainer_on(["cuda:0"], model, optimizer, callbacks=[places] * (strategy != "ddp"), **options)
        for epochs in (1, 2):
            trainer.fit(make_loader(12, 6), make_loader(6, 6), epochs=epochs)
    assert places.seen == {"cpu"}
    assert_same_weights(*models)
