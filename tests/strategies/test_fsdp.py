import copy
import pickle
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import abreast
from abreast.checkpoint.manifest import SHARDS
from abreast.errors import CollectiveError, SetupError
from abreast.model import Model
from abreast.strategies import FSDP
from tests.reference import assert_same_weights, loss_of, make_loader, make_model, make_sgd, plain_loop
from tests.strategies import awkward
from tests.strategies.awkward import Block, Net, assert_parity, make_net, trainer_of
from tests.strategies.together import Together
from tests.support.processes import TORCHRUN, Job, write_script

together = Together()
BY_BLOCK = FSDP(modules=Block)


def make_adam(model):
    return torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3)


def hooks_and_attributes(model):
    return [
        (type(layer), {name: len(value) if "hooks" in name else None for name, value in vars(layer).items()})
        for layer in model.modules()
    ]


@pytest.mark.parametrize("case", [together.add(case.__name__, case, BY_BLOCK) for case in awkward.CASES])
def test_awkward_steps(case, tmp_path_factory):
    together.check(case, tmp_path_factory)


@together
def test_any_choice_of_modules_gives_the_same_result(folder):
    nested = FSDP(modules=["blocks.*", nn.Linear], reshard_after_forward=False)
    for strategy in ("fsdp", nested, FSDP(modules=lambda module: isinstance(module, nn.Linear))):
        assert_parity(strategy, loss_of)


@together
def test_a_module_is_whole_only_while_it_runs_and_each_rank_keeps_a_share(folder):
    def is_whole(module):
        return type(module.weight) is nn.Parameter

    model, seen = make_net(), []
    optimizer = make_adam(model)
    layers = [model.stem, model.blocks[0].linear, model.blocks[1].linear]
    layers[1].register_forward_hook(lambda *_: seen.append(list(map(is_whole, layers))))
    engine = abreast.Engine(model, optimizer, loss_of, strategy=BY_BLOCK)
    engine.update(next(engine.batches(make_loader())))
    assert seen == [[True, True, False]]
    weight = model.stem.weight
    shapes = {values.to_local().shape for values in (weight, weight.grad, optimizer.state[weight]["exp_avg"])}
    assert shapes == {([3, 3, 2][engine.world.rank], 5)}
    assert model.heads[1].weight.grad is None
    expected = make_net()
    loss_of(expected, next(iter(make_loader()))).backward()
    assert_same_weights(engine.gradients(), {n: p.grad for n, p in expected.named_parameters() if p.grad is not None})
    engine.close()


@together
def test_the_model_and_the_optimizer_are_ordinary_afterwards(folder):
    model, expected, loader = make_net(), make_net(), make_loader(12, 6)
    optimizer, its_optimizer, parameters = make_adam(model), make_adam(expected), list(model.parameters())
    trainer = trainer_of(model, optimizer, loss_of, BY_BLOCK)
    trainer.fit(loader, epochs=1)
    trainer.fit(loader, epochs=2)
    assert hooks_and_attributes(model) == hooks_and_attributes(expected)
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    plain_loop(model, optimizer, loader)
    plain_loop(expected, its_optimizer, loader, 3)
    assert_same_weights(pickle.loads(pickle.dumps(copy.deepcopy(model))), expected)


@together
def test_other_optimizers_and_clips_work_on_shards(folder):
    def clip(parameters):
        norm = torch.cat([parameter.grad.full_tensor().flatten() for parameter in parameters]).norm().item()
        for parameter in parameters:
            parameter.grad.mul_(min(1.0, 0.2 / (norm + 1e-6)))

    for make in (
        lambda model: torch.optim.Adagrad(model.parameters(), 0.1, initial_accumulator_value=0.1, foreach=True),
        lambda model: torch.optim.NAdam(model.parameters(), eps=1e-3),
        lambda model: torch.optim.AdamW(model.parameters(), eps=1e-3, foreach=True),
    ):
        model, expected = make_net(), make_net()
        trainer, optimizer = trainer_of(model, make(model), loss_of, BY_BLOCK, clip=clip), make(expected)
        trainer.fit(make_loader(12, 6), epochs=1)
        trainer.fit(make_loader(12, 6), epochs=2)
        plain_loop(expected, optimizer, make_loader(12, 6), 2, clip=0.2)
        assert_same_weights(model, expected)


@together
def test_clipping_and_sam_cope_with_ranks_that_hold_no_row_of_a_weight(folder):
    def step(model, batch):
        return F.mse_loss(model(batch[0])[:, 0], batch[1].double())

    optim = abreast.optim
    for clip in (optim.ClipNorm(0.1, order=torch.inf), optim.ClipNorm(0.1, order=1), optim.ClipAdaptive(0.05)):
        models = [make_model(), make_model()]
        for model, strategy in zip(models, ("fsdp", "ddp"), strict=True):
            torch.manual_seed(0)
            model.append(nn.Linear(3, 1).double())
            optimizer = optim.SAM(optim.DecoupledDecay(make_sgd(model), 0.1), adaptive=True)
            trainer_of(model, optimizer, step, strategy, clip=clip).fit(make_loader(12, 6))
        assert_same_weights(*models)


@together
def test_the_average_is_kept_in_shards_and_used_for_evaluation(folder):
    model, expected, loader, average = make_net(), make_net(), make_loader(13, 6), abreast.optim.EMA(0.5)
    trainer = trainer_of(model, make_sgd(model), loss_of, BY_BLOCK, average=average)
    trainer.fit(loader, epochs=1)
    history = trainer.fit(loader, loader, epochs=2)
    optimizer, swa = make_sgd(expected), torch.optim.swa_utils
    averaged = swa.AveragedModel(expected, multi_avg_fn=swa.get_ema_multi_avg_fn(0.5))
    for batch in [*loader, *loader]:
        plain_loop(expected, optimizer, [batch])
        averaged.update_parameters(expected)
    assert_same_weights(average.weights(), averaged.module)
    assert history[-1]["val_loss"] == pytest.approx(loss_of(averaged, loader.dataset.tensors).item(), abs=1e-9)


@together
def test_half_weights_beside_a_batchnorm_in_full_precision(folder):
    for precision in ("O2", "bf16-true", "O3"):
        models = [make_model(nn.BatchNorm1d(8), dtype=torch.float32) for _ in range(2)]
        for model, strategy in zip(models, (FSDP(modules="0"), "ddp"), strict=True):
            scale = abreast.Precision(precision, loss_scale=8)
            trainer = trainer_of(model, make_sgd(model), loss_of, strategy, precision=scale, micro_batch_size=4)
            trainer.fit(make_loader(36, 12, torch.float32))
        assert_same_weights(*models, 0.02)


@together
def test_recurrent_layers_sparse_gradients_and_hooks_on_parameters(folder):
    def step(model, batch):
        states, _ = model["rnn"](model["embedding"](batch[0].gt(0).long()))
        return F.cross_entropy(states[:, -1], batch[1])

    def build():
        torch.manual_seed(0)
        model = nn.ModuleDict({"embedding": nn.Embedding(2, 4, sparse=True), "rnn": nn.GRU(4, 3, batch_first=True)})
        model.double()["rnn"].bias_hh_l0.register_hook(lambda gradient: 2 * gradient)
        return model

    model, expected = build(), build()
    trainer_of(model, make_sgd(model), step, FSDP(modules=nn.GRU)).fit(make_loader(13, 6))
    plain_loop(expected, make_sgd(expected), make_loader(13, 6), loss=step)
    assert_same_weights(model, expected)


@together
def test_a_modules_input_may_need_a_gradient_on_some_ranks_only_and_be_a_keyword(folder):
    def step(model, batch):
        features = model.stem(batch[0]).detach().requires_grad_(abreast.world().rank == 1)
        return F.cross_entropy(model.heads[0](model.blocks[1](x=model.blocks[0](x=features))), batch[1])

    assert_parity(BY_BLOCK, step)


@together
def test_predictions_may_take_a_different_number_of_passes_on_each_rank(folder):
    def unroll(model, batch):
        features = model.stem(batch[0])
        for _ in range(batch[1].item()):
            features = model.blocks[0](features)
        return features

    model, samples = make_net(), make_loader(7, 1)
    predicted = trainer_of(model, None, None, BY_BLOCK, micro_batch_size=1).predict(make_loader(7, 3), unroll)
    torch.testing.assert_close(predicted, torch.cat([unroll(model, batch) for batch in samples]).detach())


@together
def test_different_paths_are_an_error_on_every_rank_and_the_model_survives(folder):
    def step(model, batch):
        if abreast.position().step == 0:
            return loss_of(model, batch)
        return model.blocks[abreast.world().rank % 2](model.stem(batch[0])).sum()

    model, expected = make_net(), make_net()
    abreast.strategies.sharded.PATIENCE = 60  # a loaded machine may hold one rank back
    with pytest.raises(CollectiveError, match=r"(?s)different paths.*rank 0: .*'blocks.0'.*rank 1: .*'blocks.1'"):
        trainer_of(model, make_sgd(model), step, BY_BLOCK).fit(make_loader())
    plain_loop(expected, make_sgd(expected), list(make_loader())[:1])
    assert_same_weights(model, expected)


@together
def test_using_a_sharded_weight_from_outside_is_an_error_that_names_the_way_out(folder):
    def penalised(model, batch):
        return loss_of(model, batch) + sum(parameter.square().sum() for parameter in model.parameters()) / 100

    def reaching_in(model, batch):
        return model.blocks[0].linear(model.stem(batch[0])).mean()

    def with_gradient_penalty(model, batch):
        x = batch[0].clone().requires_grad_()
        return torch.autograd.grad(model(x).sum(), x, create_graph=True)[0].square().mean()

    abreast.strategies.sharded.PATIENCE = 60
    for step in (penalised, reaching_in, with_gradient_penalty):
        with pytest.raises(SetupError, match=r"FSDP\(modules=...\)"):
            assert_parity(BY_BLOCK, step)
        assert_parity(FSDP(modules=[]), step)


def on_meta():
    with torch.device("meta"):
        model = Net().double()
        model.norm, model.attention = nn.BatchNorm1d(8).double(), nn.MultiheadAttention(8, 2).double()
    model.blocks[1].linear.bias = model.blocks[0].linear.bias
    return model


def first_weights(strategy, **options):
    model = on_meta()
    engine = abreast.Engine(model, strategy=strategy, seed=3, **options)
    engine.close()
    return model


@together
def test_a_meta_model_gets_its_layers_own_first_values(folder):
    model = first_weights(BY_BLOCK)
    assert_same_weights(model, first_weights("fsdp"), 0)
    assert model.blocks[1].linear.bias is model.blocks[0].linear.bias
    assert not torch.equal(model.blocks[0].linear.weight, model.blocks[1].linear.weight)
    assert 0.3 < model.blocks[0].linear.weight.abs().max() <= 8**-0.5
    assert_same_weights(model.norm, nn.BatchNorm1d(8).double(), 0)
    assert model.temperature == 1.5
    assert not model.attention.out_proj.bias.any()  # the parent's turn comes after the child's


@together
def test_an_init_function_may_set_everything_from_the_top(folder):
    def init(module):
        if isinstance(module, Net):
            for parameter in module.parameters():
                parameter.normal_(5, 0.1)
            module.norm.reset_running_stats()

    model = first_weights(FSDP(modules=Block, init=init))
    assert all(parameter.min() > 4 for parameter in model.parameters())
    assert not torch.equal(model.blocks[0].linear.weight, model.blocks[1].linear.weight)
    with pytest.raises(SetupError, match=r"nothing gave 'blocks.1.linear.weight' a value"):
        first_weights(FSDP(modules=Block, init=lambda module: None))


def fit_from_meta(given, devices):
    optimizer = make_sgd(given) if isinstance(given, nn.Module) else make_sgd
    trainer = trainer_of(given, optimizer, loss_of, BY_BLOCK, devices=devices, seed=3)
    trainer.fit(make_loader(12, 6))
    return trainer.model


def resume(folder, strategy, devices, steps):
    model, average = make_net(), abreast.optim.EMA(0.5)
    options = {"devices": devices, "run_dir": folder, "average": average, "seed": 0}
    trainer_of(model, make_adam(model), loss_of, strategy, **options).fit(make_loader(), steps=steps, resume=True)
    return {**model.state_dict(), **{f"average {name}": value for name, value in average.weights().items()}}


@together
def test_checkpoints_pass_between_sharded_and_whole_runs(folder):
    for strategy, steps in ((BY_BLOCK, 2), ("ddp", 4), ("fsdp", 6), ("torch-ddp", 7)):
        resumed = resume(folder / "run", strategy, "auto", steps)
    assert_same_weights(resumed, resume(folder / "unbroken", "ddp", "auto", 7))


@pytest.mark.backend
def test_checkpoints_resume_on_any_process_count(tmp_path):
    for strategy, devices, steps in ((BY_BLOCK, 2, 2), ("ddp", 1, 4), (BY_BLOCK, 3, 6), ("fsdp", 2, 8)):
        resumed = resume(tmp_path / "run", strategy, devices, steps)
    assert_same_weights(resumed, resume(tmp_path / "unbroken", "ddp", 1, 8))
    files = (tmp_path / "run/checkpoints/step-00000008").rglob("*")
    assert sum(file.is_file() and file.parent.name == SHARDS for file in files) == 2


@pytest.mark.filterwarnings("ignore:The layer 'norm'")
def test_a_meta_model_trains_alike_on_any_process_count():
    expected = first_weights(BY_BLOCK)
    plain_loop(expected, make_sgd(expected), make_loader(12, 6))
    for given, devices in ((on_meta, 1), (on_meta(), 1), (on_meta(), 2), (on_meta, 2)):
        model = fit_from_meta(given, devices)
        assert_same_weights(model, expected)
        assert model.blocks[1].linear.bias is model.blocks[0].linear.bias


def test_by_default_the_large_members_of_lists_are_sharded_one_by_one():
    with torch.device("meta"):
        encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(256, 4, batch_first=True), 5)
        model = nn.Sequential(nn.Linear(4, 256), encoder, nn.Linear(256, 2000))
    assert sorted(FSDP()._units(Model(model))) == [*(f"1.layers.{index}" for index in range(5)), "2"]


@pytest.mark.parametrize(
    ("model", "optimizer", "options", "message"),
    [
        (nn.LazyLinear(3), torch.optim.SGD, {}, "Run the model once"),
        (nn.Linear(3, 3), torch.optim.SGD, {"micro_batch_size": "auto"}, "Give a number"),
        (nn.Linear(3, 3), torch.optim.Adafactor, {}, "Use AdamW"),
        (nn.Embedding(3, 3, sparse=True), torch.optim.SparseAdam, {}, "Use Adam"),
        (nn.Linear(3, 3, device="meta"), torch.optim.Adagrad, {}, "state on the meta device"),
        (Net(), torch.optim.SGD, {"strategy": FSDP(modules="block.*")}, r"matches no submodule.*'blocks.0'"),
        (Net(), torch.optim.SGD, {"strategy": FSDP(modules=nn.ModuleList)}, "forward method"),
    ],
)
def test_what_cannot_work_is_refused_when_the_trainer_is_built(model, optimizer, options, message):
    with pytest.raises(SetupError, match=message):
        abreast.Trainer(model, optimizer(model.parameters()), loss_of, **{"strategy": "fsdp", "devices": 2, **options})


@pytest.mark.parametrize("options", [{"modules": 3}, {"modules": [Block()]}, {"init": 0}, {"reshard_after_forward": 2}])
def test_bad_options_are_refused(options):
    with pytest.raises(TypeError, match=next(iter(options))):
        FSDP(**options)


@pytest.mark.backend
def test_naming_the_strategy_does_not_import_fsdp2():
    code = "import sys, abreast; abreast.strategies.FSDP(); assert 'torch.distributed.fsdp' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)


@pytest.mark.backend
def test_four_processes_each_hold_at_most_35_percent_of_the_state(tmp_path):
    pytest.importorskip("transformers")
    from benchmarks import fsdp_memory

    size = fsdp_memory.pretrain(tmp_path / "base", width=16, layers=1)
    fsdp_memory.fine_tune("fsdp", 4, tmp_path, steps=4)
    assert 0.25 <= int((tmp_path / "state.json").read_text()) / (16 * size) <= 0.35


@pytest.mark.backend
def test_workers_with_half_weights_evaluate_without_handing_the_model_back():
    model, loader = make_model(dtype=torch.float32), make_loader(dtype=torch.float32)
    trainer = trainer_of(model, make_sgd(model), loss_of, "fsdp", devices=2, precision="O3")
    trainer.fit(loader)
    assert trainer.evaluate(loader)["loss"] == pytest.approx(loss_of(model, loader.dataset.tensors).item(), abs=0.01)


@pytest.mark.backend
def test_a_transformers_model_is_initialised_its_own_way_and_trains_like_the_plain_loop():
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=32, hidden_size=16, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2
    )
    config.tie_word_embeddings = True
    strategy, batches = FSDP(modules="model.layers.*"), [torch.arange(24).view(3, 8)] * 2

    def step(model, tokens):
        return model(tokens, labels=tokens).loss

    with torch.device("meta"):
        model, expected = transformers.LlamaForCausalLM(config), transformers.LlamaForCausalLM(config)
    abreast.Engine(expected, strategy=strategy, seed=3).close()
    assert expected.lm_head.weight.std().item() == pytest.approx(config.initializer_range, rel=0.2)
    trainer_of(model, make_sgd(model), step, strategy, devices=2, seed=3).fit(batches)
    plain_loop(expected, make_sgd(expected), batches, loss=step)
    assert_same_weights(model, expected, 1e-5)
    assert model.lm_head.weight is model.model.embed_tokens.weight


@pytest.mark.backend
def test_under_torchrun_every_process_ends_with_an_ordinary_model(tmp_path):
    source = """
        import torch, abreast
        from tests.reference import loss_of, make_loader, make_model, make_sgd

        model = make_model()
        abreast.Trainer(model, make_sgd(model), loss_of, strategy="fsdp").fit(make_loader())
        torch.save(model.state_dict(), f"{abreast.world().rank}.pt")
    """
    command = [*TORCHRUN, "--nproc-per-node=2", "--master-addr=127.0.0.1", write_script(tmp_path, source)]
    with Job(command, cwd=tmp_path, isolated=True) as job:
        job.finish()
    expected = make_model()
    plain_loop(expected, make_sgd(expected), make_loader())
    for rank in range(2):
        assert_same_weights(torch.load(tmp_path / f"{rank}.pt"), expected)
