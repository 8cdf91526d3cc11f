"""A model that is loaded by shard, stays sharded between calls, and is exported without ever being whole."""

import errno
import gc
import json
import shutil
import warnings

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import abreast
from abreast.checkpoint import shard_folder, stored
from abreast.errors import AbreastWarning, CheckpointError, SetupError
from abreast.strategies import FSDP
from abreast.strategies.lockstep import Lockstep
from tests.reference import assert_same_weights, loss_of, make_loader, make_sgd, plain_loop
from tests.strategies.awkward import Block, Net, assert_parity, make_net, trainer_of
from tests.strategies.together import Together

together = Together(devices=2)


def pretrained():
    model = make_net()
    model.blocks[1].linear.bias = model.blocks[0].linear.bias
    model.stem.requires_grad_(False)
    return model


def on_meta():
    with torch.device("meta"):
        return pretrained()


def make_adam(model):
    return torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3)


def write(path, changes=()):
    weights = {key: value.clone() for key, value in pretrained().state_dict().items()} | dict(changes)
    path.parent.mkdir(exist_ok=True)
    save_file({key: value for key, value in weights.items() if value is not None}, path)
    return path


def shared_file(folder):
    return abreast.world().on_main(write, folder / "base.safetensors", {"blocks.0.linear.bias": None})


def loaded(path, model=None, **options):
    model = model or on_meta()
    abreast.Engine(model, strategy=FSDP(modules=Block, weights=path, **options)).close()
    return model


def shard_folders(run_dir):
    return list(run_dir.glob(f"{shard_folder.PREFIX}*"))


@together
def test_each_rank_reads_only_its_rows(folder):
    path, sizes, read = shared_file(folder), [], stored.TensorFile.read
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stored.TensorFile, "read", lambda file, at, size: sizes.append(size) or read(file, at, size))
        model = loaded(path)
    assert_same_weights(model, pretrained(), 0)
    assert model.blocks[1].linear.bias is model.blocks[0].linear.bias
    assert abreast.world().all_reduce(torch.tensor(sum(sizes))) == 8 + sum(p.nbytes for p in model.parameters())


def check_a_whole_life(path, run_dir, **options):
    """Returns how often this process had built the model before it was asked for."""
    builds, expected, loader, average = [], pretrained(), make_loader(13, 6), abreast.optim.EMA(0.5, evaluate=False)
    optimizer, strategy = make_adam(expected), FSDP(modules=Block, weights=path)
    options |= {"run_dir": run_dir, "average": average}
    trainer = trainer_of(lambda: builds.append(1) or on_meta(), make_adam, loss_of, strategy, **options)
    swa = torch.optim.swa_utils
    averaged = swa.AveragedModel(expected, multi_avg_fn=swa.get_ema_multi_avg_fn(0.5))
    for epochs in (1, 2):
        trainer.fit(loader, epochs=epochs)
        for batch in loader:
            plain_loop(expected, optimizer, [batch])
            averaged.update_parameters(expected)
    assert trainer.evaluate(loader)["loss"] == pytest.approx(loss_of(expected, loader.dataset.tensors).item(), abs=1e-9)
    count = len(builds)
    trainer.export(run_dir / "export")
    assert_same_weights(load_file(run_dir / "export/model.safetensors"), expected)
    (kept,) = shard_folders(run_dir)
    assert not any("stem" in key for key in stored.open_shards(kept.glob("shards/*")) if key.startswith("weights"))
    if abreast.world().size > 1:
        abreast.world().barrier()
    abreast.world().on_main(shutil.rmtree, run_dir)
    assert_same_weights(trainer.model, expected)
    assert_same_weights(average.weights(), dict(averaged.module.named_parameters()))
    torch.testing.assert_close(trainer.optimizer.state_dict()["state"], optimizer.state_dict()["state"])
    return count


def test_a_model_from_a_function_stays_on_the_disk_until_it_is_asked_for(tmp_path):
    assert check_a_whole_life(write(tmp_path / "base.safetensors"), tmp_path / "run", devices=2) == 0


@together
def test_under_a_launcher_it_stays_there_too(folder):
    with pytest.MonkeyPatch.context() as patch:
        gathered, full = [], abreast.strategies.sharded.ShardedModel.full
        patch.setattr(abreast.strategies.sharded.ShardedModel, "full", lambda *a: gathered.append(a[1]) or full(*a))
        check_a_whole_life(shared_file(folder), folder / "run")
    assert all(tensor.ndim == 0 for tensor in gathered)


@together
def test_one_rank_may_ask_for_the_model_and_change_it(folder):
    expected, loader, world = pretrained(), make_loader(12, 6), abreast.world()
    trainer = trainer_of(on_meta, make_sgd, loss_of, FSDP(weights=shared_file(folder)), run_dir=folder / "run")
    trainer.fit(loader)
    plain_loop(expected, optimizer := make_sgd(expected), loader)
    for model in [expected, *([trainer.model] if world.is_main else [])]:
        model.heads[0].weight.data.zero_()
    trainer.fit(loader, epochs=2)
    plain_loop(expected, optimizer, loader)
    assert_same_weights(trainer.model, expected)
    world.barrier()
    assert not shard_folders(folder / "run")


@together
def test_one_rank_may_ask_for_the_model_before_the_first_call(folder):
    expected, trainer = pretrained(), trainer_of(on_meta, make_sgd, loss_of, FSDP(weights=shared_file(folder)))
    if abreast.world().is_main:
        assert_same_weights(trainer.model, expected, 0)
    trainer.fit(make_loader(6, 6))
    plain_loop(expected, make_sgd(expected), make_loader(6, 6))
    assert_same_weights(trainer.model, expected)


@together
def test_the_shards_go_with_the_trainer_or_else_with_the_next_job(folder):
    world, left = abreast.world(), folder / "run" / f"{shard_folder.PREFIX}killed"
    trainer = trainer_of(on_meta, make_sgd, loss_of, FSDP(weights=shared_file(folder)), run_dir=folder / "run")
    world.on_main(left.mkdir, parents=True)
    trainer.fit(make_loader(6, 6))
    assert len(shard_folders(folder / "run")) == 1 and not left.exists()
    world.barrier()
    del trainer
    gc.collect()
    world.barrier()
    assert not shard_folders(folder / "run")


@together
def test_with_no_room_on_the_disk_the_model_is_gathered(folder):
    def full(*arguments, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    expected, world = pretrained(), abreast.world()
    trainer = trainer_of(on_meta, make_sgd, loss_of, FSDP(weights=shared_file(folder)))
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(record=True) as seen:
        if world.rank == 1:
            patch.setattr(shard_folder.paths, "write", full)
        trainer.fit(make_loader(12, 6))
    assert sum("No space left on device (on rank 1)" in str(each.message) for each in seen) == world.is_main
    plain_loop(expected, make_sgd(expected), make_loader(12, 6))
    assert_same_weights(trainer.model, expected)


@together
def test_after_an_error_on_all_ranks_the_trainer_goes_on(folder):
    def step(model, batch):
        if abreast.position().step == 1 and not failed:
            failed.append(1)
            raise KeyError("once")
        return loss_of(model, batch)

    abreast.strategies.sharded.PATIENCE = 60
    failed, expected, loader = [], pretrained(), make_loader(18, 6)
    trainer = trainer_of(on_meta, make_adam, step, FSDP(weights=shared_file(folder)))
    with pytest.raises(KeyError):
        trainer.fit(loader)
    trainer.fit(loader)
    plain_loop(expected, make_adam(expected), loader)
    assert_same_weights(trainer.model, expected)


def test_a_second_fit_does_not_load_the_pretrained_weights_again(tmp_path):
    model, expected, loader = on_meta(), pretrained(), make_loader(12, 6)
    trainer = trainer_of(model, make_adam(model), loss_of, FSDP(weights=write(tmp_path / "base.safetensors")))
    trainer.fit(loader, epochs=1)
    trainer.fit(loader, epochs=2)
    plain_loop(expected, make_adam(expected), loader, 2)
    assert_same_weights(model, expected)


def test_before_any_call_the_model_and_the_export_have_the_pretrained_weights(tmp_path):
    trainer = trainer_of(on_meta, None, loss_of, FSDP(weights=write(tmp_path / "base.safetensors")), devices=2)
    trainer.export(tmp_path / "out" / "all.safetensors")
    assert_same_weights(load_file(tmp_path / "out" / "all.safetensors"), pretrained(), 0)
    assert_same_weights(trainer.model, pretrained(), 0)


def test_several_files_with_an_index_and_another_dtype(tmp_path):
    weights = {key: value.bfloat16() for key, value in pretrained().state_dict().items()}
    files = {key: f"model-0000{1 + ('heads' in key)}-of-00002.safetensors" for key in weights}
    for name in set(files.values()):
        save_file({key: weights[key] for key in weights if files[key] == name}, tmp_path / name)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}), encoding="utf-8-sig")
    assert_same_weights(loaded(tmp_path), {key: value.double() for key, value in weights.items()}, 0)


def test_a_layer_that_was_built_with_values_keeps_them_and_left_over_weights_are_named(tmp_path):
    model = on_meta()
    model.heads[0] = head = nn.Linear(8, 7).double()
    del model.heads[3]
    before = head.weight.clone()
    with pytest.warns(AbreastWarning) as seen:
        loaded(write(tmp_path / "base.safetensors"), model)
    unused, passed_over = (str(each.message) for each in seen)
    assert "no place for 2" in unused and "heads.3.bias" in unused and "heads.0.bias are not loaded" in passed_over
    assert torch.equal(model.heads[0].weight, before) and torch.equal(model.stem.weight, pretrained().stem.weight)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bool])
def test_a_buffer_that_is_in_no_file_must_be_rebuilt(dtype, tmp_path):
    def build():
        model = on_meta()
        model.register_buffer("mask", torch.ones(3, dtype=dtype, device="meta"), persistent=False)
        return model

    path, model = write(tmp_path / "base.safetensors"), build()
    with pytest.raises(SetupError, match="nothing gave 'mask' a value"):
        loaded(path, model)
    loaded(path, model, init=lambda layer: layer.mask.fill_(1) if isinstance(layer, Net) else None)
    assert model.mask.all() and torch.equal(model.temperature, pretrained().temperature)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"heads.2.bias": None}, "Missing: heads.2.bias"),
        ({"stem.weight": torch.zeros(5, 8)}, r"stem.weight is \(5, 8\) there and \(8, 5\) in the model"),
        ({"stem.weight": torch.zeros(8, 5, dtype=torch.int8)}, "Quantized: stem.weight is torch.int8"),
        ({"blocks.1.linear.bias": torch.zeros(8)}, "blocks.0.linear.bias and blocks.1.linear.bias differ"),
    ],
)
def test_weights_that_do_not_fit_are_named_when_the_trainer_is_built(changes, message, tmp_path):
    with pytest.raises(SetupError, match=message):
        trainer_of(on_meta(), None, None, FSDP(weights=write(tmp_path / "base.safetensors", changes)), devices=2)


def test_what_is_no_set_of_weights_is_refused(tmp_path):
    cut = write(tmp_path / "cut" / "model.safetensors")
    cut.write_bytes(cut.read_bytes()[:-8])
    for path, message in ((tmp_path / "org/name", "snapshot_download"), (tmp_path, "no safetensors"), (cut, "whole")):
        with pytest.raises(SetupError, match=message):
            trainer_of(on_meta(), None, None, FSDP(weights=path))
    with pytest.raises(SetupError, match="this one has values"):
        trainer_of(pretrained(), None, None, FSDP(weights=write(tmp_path / "base.safetensors")))


def test_a_checkpoint_without_the_frozen_weights_goes_on_top_of_its_base(tmp_path):
    base, options = write(tmp_path / "base.safetensors"), {"run_dir": tmp_path / "run"}
    callbacks = [abreast.callbacks.Checkpoint(frozen=False)]
    (trainer := trainer_of(on_meta, make_adam, loss_of, FSDP(weights=base), callbacks=callbacks, **options)).fit(
        make_loader(6, 6)
    )
    with warnings.catch_warnings():
        warnings.simplefilter("error", AbreastWarning)
        assert_same_weights(loaded([base, tmp_path / "run/checkpoints/best"]), trainer.model, 0)
    for path, message in (("run/checkpoints/best", r"weights=\[base, adapter\]"), ("run", "one of its checkpoints")):
        with pytest.raises(SetupError, match=message):
            loaded(tmp_path / path)
    with pytest.warns(AbreastWarning, match="has not trained or resumed"):
        trainer_of(on_meta, None, None, FSDP(weights=base), **options).export(tmp_path / "out")


def test_a_file_that_was_replaced_is_never_read(tmp_path):
    path = write(tmp_path / "base.safetensors")
    weights = stored.open_shards([path])
    write(path, {"more": torch.ones(1)})
    with pytest.raises(CheckpointError, match="was changed or deleted"):
        weights["stem.weight"].full()


def test_an_export_replaces_an_earlier_one_and_nothing_else(tmp_path):
    base = write(tmp_path / "base" / "model.safetensors")
    trainer = trainer_of(on_meta, None, loss_of, FSDP(weights=base.parent))
    for _ in range(2):
        trainer.export(tmp_path / "out")
    assert [file.name for file in (tmp_path / "out").iterdir()] == ["model.safetensors"]
    (tmp_path / "out" / "adapter_config.json").touch()
    for path, message in (
        (base, "holds the pretrained weights"),
        (base.parent, "holds the pretrained weights"),
        (tmp_path / "out", "adapter_config.json, which `from_pretrained` might load"),
        (tmp_path / "out" / "adapter_config.json", "is a file"),
        (tmp_path / "weights.pt", "writes safetensors"),
    ):
        with pytest.raises(SetupError, match=message):
            trainer.export(path)


# static_graph, and the model in a callback

STATIC = FSDP(modules=Block, static_graph=True)


@together
def test_a_static_graph_needs_no_announcements_even_for_fillers_and_discarded_pieces(folder):
    def step(model, batch):
        at = abreast.position()
        counts.append(len(exchanges))
        if (at.step, at.piece) == (3, 1):
            return None
        return abreast.Output(loss_of(model, batch), weight=0 if (at.step, at.piece) == (4, 1) else at.size)

    counts, exchanges, exchange, batches = [], [], Lockstep._exchange, list(make_loader(31, 6))
    model, expected = make_net(), make_net()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Lockstep, "_exchange", lambda *arguments: exchanges.append(1) or exchange(*arguments))
        trainer_of(model, make_sgd(model), step, STATIC).fit(batches)
    assert 0 < counts[1] < counts[2] == len(exchanges)
    batches[3:5] = [[values[:3] for values in batch] for batch in batches[3:5]]
    plain_loop(expected, make_sgd(expected), batches)
    assert_same_weights(model, expected)
    assert_parity(STATIC, loss_of, loader=make_loader(25, 6), micro_batch_size=2, activation_checkpointing=Block)


@together
def test_leaving_a_static_graph_is_an_error(folder):
    def step(model, batch):
        return loss_of(model, batch) if abreast.position().step < 2 else model.blocks[1](model.stem(batch[0])).mean()

    abreast.strategies.sharded.PATIENCE = 60
    with pytest.raises(SetupError, match=r"static_graph=True.*is about to run 'blocks.1'"):
        assert_parity(STATIC, step)


@together
def test_a_callback_that_calls_the_model_is_told_what_to_call(folder):
    class Sampling(abreast.callbacks.Callback):
        def on_fit_end(self, run):
            for part in (run.model, run.model.blocks[0]):
                with pytest.raises(SetupError, match=r"run.engine.predict\(\[batch\]"):
                    part(x)
            self.outputs = run.engine.predict([x], lambda model, x: model(x))

    x, model, sampling = make_loader().dataset.tensors[0][:3], make_net(), Sampling()
    trainer_of(model, make_sgd(model), loss_of, FSDP(modules=Block), callbacks=[sampling]).fit(make_loader(6, 6))
    torch.testing.assert_close(sampling.outputs, model(x).detach())
