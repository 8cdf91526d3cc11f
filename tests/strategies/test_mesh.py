"""Replicated sharding and tensor parallelism, on four ranks."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel

import abreast
from abreast.errors import AbreastWarning, SetupError
from abreast.strategies import FSDP
from tests.reference import assert_same_weights, make_sgd, plain_loop
from tests.strategies.awkward import trainer_of
from tests.strategies.test_fsdp import hooks_and_attributes
from tests.strategies.together import Together

together = Together(devices=4)
WORDS, WIDTH, HEAD = 11, 12, 3


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.o = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.norm, self.heads, self.p = nn.LayerNorm(HEAD), (-1, HEAD), 0.0

    def forward(self, x):
        q, k, v = (layer(x).unflatten(-1, self.heads).transpose(1, 2) for layer in (self.q, self.k, self.v))
        mixed = F.scaled_dot_product_attention(self.norm(q), k, v, is_causal=True, dropout_p=self.p * self.training)
        return self.o(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = Attention()
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 20), nn.SiLU(inplace=True), nn.Dropout(0), nn.Linear(20, WIDTH))

    def forward(self, x):
        x = x + self.attention(x)
        return x + self.mlp(x)


class Tiny(nn.Module):
    """Nothing divides evenly in the vocabulary, nor in the half of a hidden layer that FSDP2 divides again."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(WORDS, WIDTH, padding_idx=7), nn.Linear(WIDTH, WORDS)
        self.blocks, self.scale = nn.Sequential(Block()), nn.Parameter(torch.tensor(0.3))
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        return self.head(self.blocks(self.embedding(tokens))) * self.scale


PLAN = {
    "embedding": RowwiseParallel(input_layouts=Replicate()),
    "head": ColwiseParallel(output_layouts=Replicate()),
    "blocks.*.attention.[qkv]": ColwiseParallel(),
    "blocks.*.attention.o": RowwiseParallel(),
    "blocks.*.mlp.0": "colwise",
    "blocks.*.mlp.3": "rowwise",
}
MESHES = {
    "replicas": {"replicas": 2},
    "tensor": {"tensor": 2},
    "both": {"replicas": 2, "tensor": 2},
    "only tensor": {"tensor": 4},
}


def on_mesh(name="tensor", **options):
    return FSDP(**{"modules": Block, "plan": PLAN, **MESHES[name], **options})


def make_tiny(dtype=torch.float64):
    torch.manual_seed(0)
    return Tiny().to(dtype)


def make_batches(sizes=(5, 3, 1)):
    generator = torch.Generator().manual_seed(1)
    tokens = [torch.randint(WORDS, (size, 6), generator=generator) for size in sizes]
    return [(each, torch.arange(6) < torch.randint(2, 7, (len(each), 1), generator=generator)) for each in tokens]


def loss_of(model, batch):
    tokens, real = batch
    return F.cross_entropy(model(tokens)[:, :-1].mT, tokens.masked_fill(~real, -100)[:, 1:])


def step(model, batch):
    return abreast.Output(loss_of(model, batch), weight=batch[1][:, 1:].sum())


def make_adam(model):
    return torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3, foreach=True)


def assert_parity(strategy, model=None, make=make_sgd, **options):
    model = model or make_tiny()
    expected = copy.deepcopy(model)
    losses = plain_loop(expected, make(expected), make_batches(), loss=loss_of, clip=0.5)
    trainer = trainer_of(model, make(model), step, strategy, clip=0.5, **options)
    history = trainer.fit(make_batches(), make_batches((3,)))
    assert_same_weights(model, expected)
    weights = [batch[1][:, 1:].sum().item() for batch in make_batches()]
    assert history[-1]["loss"] == pytest.approx(sum(map(float.__mul__, losses, map(float, weights))) / sum(weights))
    assert history[-1]["val_loss"] == pytest.approx(loss_of(expected, *make_batches((3,))).item(), abs=1e-9)
    assert hooks_and_attributes(model) == hooks_and_attributes(expected)
    assert model.head.weight is model.embedding.weight


@pytest.mark.parametrize("name", [together.add(name, assert_parity, on_mesh(name)) for name in MESHES])
def test_a_mesh_equals_the_plain_loop(name, tmp_path_factory):
    together.check(name, tmp_path_factory)


@together
def test_a_divided_layer_may_be_gathered_by_itself_and_recomputed(folder):
    assert_parity(on_mesh(modules="blocks.*.mlp.[03]"), activation_checkpointing=Attention)


@together
def test_after_an_error_on_all_ranks_the_model_is_whole(folder):
    abreast.strategies.sharded.PATIENCE = 60
    model = make_tiny()
    with pytest.raises(ZeroDivisionError):
        trainer_of(model, make_sgd(model), lambda *_: 1 / 0, on_mesh()).fit(make_batches())
    assert_same_weights(model, make_tiny(), 0)


@together
def test_each_rank_holds_only_its_part(folder):
    for name, share in (("replicas", 2), ("tensor", 4), ("both", 2)):
        model = make_tiny()
        engine = abreast.Engine(model, strategy=on_mesh(name))
        assert model.blocks[0].mlp[0].weight.to_local().shape == (20 // share, WIDTH)
        engine.close()


@together
def test_other_clips_sam_and_the_average_work_across_the_meshes_of_a_model(folder):
    optim = abreast.optim
    for clip in (optim.ClipNorm(0.1, order=1), optim.ClipAdaptive(0.05)):
        results = []
        for strategy in (on_mesh(), "ddp"):
            model, average = make_tiny(), optim.EMA(0.5)
            optimizer = optim.SAM(make_sgd(model), adaptive=True)
            trainer_of(model, optimizer, step, strategy, clip=clip, average=average).fit(make_batches((3, 2)))
            results.append({**model.state_dict(), **{f"average {k}": v for k, v in average.weights().items()}})
        assert_same_weights(*results)


@together
def test_checkpoints_move_between_any_meshes(folder):
    batches, expected = make_batches((3,) * 6), make_tiny()
    plain_loop(expected, make_adam(expected), batches, loss=loss_of)
    strategies = [on_mesh("tensor"), on_mesh("replicas"), on_mesh("only tensor"), "ddp", on_mesh("both"), on_mesh()]
    for steps, strategy in enumerate(strategies, 1):
        model = make_tiny()
        trainer_of(model, make_adam(model), step, strategy, run_dir=folder).fit(batches, steps=steps, resume=True)
    assert_same_weights(model, expected)


def with_dropout(strategy, between, attention=0.0):
    model = make_tiny()
    for block in model.blocks:
        block.mlp[2], block.attention.p = between, attention
    trainer_of(model, make_sgd(model), step, strategy, micro_batch_size=2, seed=0).fit(make_batches((4, 3)))
    return model


@together
def test_dropout_of_divided_features_is_that_of_one_device(folder):
    with warnings.catch_warnings():
        warnings.simplefilter("error", AbreastWarning)
        assert_same_weights(with_dropout(on_mesh(), nn.Dropout(0.3)), with_dropout("ddp", nn.Dropout(0.3)))


@together
def test_other_randomness_in_divided_features_is_warned_about(folder):
    for arguments in ((nn.Identity(), 0.3), (nn.AlphaDropout(0.3),)):
        abreast.world().member.warned.clear()
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            with_dropout(on_mesh(), *arguments)
        assert sum("attention dropout" in str(each.message) for each in seen) == abreast.world().is_main


@together
def test_code_that_mixes_divided_features_is_an_error(folder):
    abreast.strategies.sharded.PATIENCE = 60
    softmax, fixed_heads, unfinished = make_tiny(), make_tiny(), make_tiny()
    softmax.blocks[0].mlp[2] = nn.Softmax(-1)
    nn.init.zeros_(softmax.blocks[0].mlp[3].weight)  # so that the first outputs are right all the same
    fixed_heads.blocks[0].attention.heads = (4, HEAD)
    for model, plan, message in (
        (softmax, PLAN, "'blocks.0.mlp' gives another result"),
        (fixed_heads, PLAN, "'blocks.0.attention' fails"),
        (unfinished, PLAN | {"blocks.*.mlp.3": "rowwise_split_input"}, "'blocks.0.mlp.3' gets features"),
    ):
        with pytest.raises(SetupError, match=message):
            trainer_of(model, make_sgd(model), step, on_mesh(plan=plan)).fit(make_batches())

    def features(model, batch):
        return model.blocks[0].mlp[0](model.embedding(batch[0])).mean()

    with pytest.raises(SetupError, match="returns a tensor of which each rank has only a part"):
        trainer_of(unfinished, make_sgd(unfinished), features, on_mesh(modules=[])).fit(make_batches())


class Scaling(torch.autograd.Function):
    """As a fused kernel, it gets its weight past `Divided`."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x * weight

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient * weight, (gradient * x).flatten(0, -2).sum(0).as_subclass(torch.Tensor)


class FusedNorm(nn.LayerNorm):
    def forward(self, x):
        return Scaling.apply(x, self.weight)


@together
def test_a_gradient_that_is_only_one_ranks_share_is_an_error(folder):
    abreast.strategies.sharded.PATIENCE = 60
    model = make_tiny()
    model.blocks[0].attention.norm = FusedNorm(HEAD).double()
    with pytest.raises(SetupError, match=r"gradient of 'blocks.0.attention.norm.weight' differs"):
        trainer_of(model, make_sgd(model), step, on_mesh()).fit(make_batches())


@together
def test_features_may_stay_dtensors_between_the_layers(folder):
    plan = {"blocks.*.mlp.0": ColwiseParallel(use_local_output=False), "blocks.*.mlp.3": RowwiseParallel()}
    model = make_tiny()
    for block in model.blocks:
        block.mlp[1] = nn.Softmax(-1)
    assert_parity(on_mesh(plan=plan, static_graph=True), model, micro_batch_size=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"plan": None}, "needs a `plan`"),
        ({"plan": {}}, "divides no layer"),
        ({"plan": PLAN | {"blocks.*.attention.norm": SequenceParallel()}}, r"style SequenceParallel\(...\)"),
        ({"plan": PLAN | {"head": "packed_colwise"}}, "style 'packed_colwise'"),
        ({"plan": PLAN | {"head": ColwiseParallel}}, "style ColwiseParallel,"),
        ({"plan": PLAN | {"head": ColwiseParallel(output_layouts=Shard(1))}}, r"must be Replicate\(\) or Shard\(-1\)"),
        ({"plan": PLAN | {"blocks.mlp": "colwise"}}, "matches no submodule"),
        ({"plan": PLAN | {"blocks.*.attention.norm": "colwise"}}, "it is a LayerNorm"),
        ({"plan": PLAN | {"embedding": RowwiseParallel()}}, "gets all tokens"),
        ({"plan": PLAN | {"embedding": "embedding_colwise"}}, r"\['embedding', 'head'\] share a weight"),
        ({"plan": {"blocks.*.mlp.0": "colwise"}}, "no layer takes it so"),
        ({"tensor": 3}, "20 features do not divide evenly"),
        ({"replicas": 5}, "needs a multiple of 10 devices"),
    ],
)
def test_a_mesh_that_cannot_work_is_refused_when_the_trainer_is_built(options, message):
    model = make_tiny()
    with pytest.raises(SetupError, match=message):
        abreast.Trainer(model, make_sgd(model), step, devices=12, strategy=on_mesh(**options))


def test_compiling_a_divided_model_is_refused():
    with pytest.raises(SetupError, match="compile"):
        abreast.Trainer(make_tiny(), devices=2, strategy=on_mesh(), compile=True)
