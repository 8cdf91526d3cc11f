"""Small models of many kinds, each in a right form and with one planted fault.

`GALLERY` holds the cases by name. `case.build(right)` makes a fresh `Job`, and `case.causes` is what `verify` must find
in the faulty one. The right forms give the plain loop's result on any devices, apart from their random numbers.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset, TensorDataset

import abreast
from abreast import BatchLoss, Output

SAMPLES, BATCH = 24, 8
FIXED = {"micro_batch_size": 4}
UNEVEN = {"micro_batch_size": 3}


@dataclass
class Job:
    model: Any
    step: Any
    data: Any
    options: dict = field(default_factory=dict)
    optimizer: Any = None

    def __post_init__(self):
        if self.optimizer is None:
            self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.05, momentum=0.9)

    def trainer(self, **options):
        options = {"seed": 0, "progress": False, **self.options, **options}
        return abreast.Trainer(self.model, self.optimizer, self.step, **options)


class Case(NamedTuple):
    name: str
    build: Callable[[bool], Job]
    causes: tuple[str, ...]


GALLERY: dict[str, Case] = {}


def case(*causes):
    def add(make):
        def build(right):
            with torch.random.fork_rng(devices=[]):
                torch.manual_seed(0)
                return make(right)

        GALLERY[make.__name__] = Case(make.__name__, build, causes)
        return make

    return add


def mlp(inputs=5, outputs=3, *middle):
    return nn.Sequential(nn.Linear(inputs, 6), *middle, nn.Tanh(), nn.Linear(6, outputs))


def rows(*shape):
    return torch.randn(SAMPLES, *shape)


def labels(classes=3, *shape):
    return torch.randint(classes, (SAMPLES, *shape))


def loader(*tensors, **options):
    return DataLoader(TensorDataset(*tensors), BATCH, **options)


def sentences():
    tokens = [torch.randint(1, 11, (int(length),)) for length in torch.randint(2, 12, (SAMPLES,))]
    return DataLoader(tokens, BATCH, collate_fn=partial(pad_sequence, batch_first=True))


def classify(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def whole_if(right, fn, *values):
    """The fault of many cases: a loss of the whole batch that is computed on each piece."""
    return BatchLoss(fn, *values) if right else fn(*values)


# Randomness and normalisation


@case("dropout")
def dropout(right):
    return Job(mlp(5, 3, nn.Dropout(0.3)), classify, loader(rows(5), labels(), shuffle=True), FIXED if right else {})


@case("batchnorm")
def convnet(right):
    model = nn.Sequential(nn.Conv2d(1, 3, 3), nn.BatchNorm2d(3), nn.ReLU(), nn.Flatten(), nn.Linear(12, 3))
    return Job(abreast.sync_batchnorm(model) if right else model, classify, loader(rows(1, 4, 4), labels()))


class Whitening(nn.Module):
    def __init__(self, axis):
        super().__init__()
        self.axis = axis

    def forward(self, x):
        return (x - x.mean(self.axis, keepdim=True)) / x.std(self.axis, keepdim=True)


@case("layer")
def whitening(right):
    return Job(mlp(5, 3, Whitening(1 if right else 0)), classify, loader(rows(5), labels()), FIXED)


class Jittered(Dataset):
    def __init__(self, generator):
        self.x, self.y, self.generator = rows(5), labels(), generator

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        return self.x[index] + 0.3 * (self.generator or np.random).normal(), self.y[index]


@case("private generator")
def augmentation(right):
    return Job(mlp(), classify, DataLoader(Jittered(None if right else np.random.default_rng(0)), BATCH), FIXED)


@case("private generator")
def diffusion(right):
    generator = None if right else torch.Generator().manual_seed(0)

    def step(model, batch):
        (x,) = batch
        time = torch.randint(1, 10, (len(x), 1)) / 10
        noise = torch.randn(x.shape, generator=generator)
        return F.mse_loss(model(torch.cat([(1 - time).sqrt() * x + time.sqrt() * noise, time], 1)), noise)

    return Job(mlp(6, 5), step, loader(rows(5)), FIXED)


# Means over something other than samples


@case("weight")
def class_weights(right):
    weights = torch.tensor([1.0, 5.0, 0.2])

    def step(model, batch):
        x, y = batch
        return Output(F.cross_entropy(model(x), y, weight=weights), weight=weights[y].sum() if right else None)

    return Job(mlp(), step, loader(rows(5), labels()), {**UNEVEN, "clip": 0.5})


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(11, 4), nn.Linear(4, 11)
        self.block = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.1, batch_first=True)

    def forward(self, tokens):
        future = torch.ones(tokens.shape[1], tokens.shape[1], dtype=torch.bool).triu(1)
        return self.head(self.block(self.embed(tokens), future))


@case("weight")
def language_model(right):
    def step(model, tokens):
        loss = F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten(), ignore_index=0)
        return Output(loss, weight=(tokens[:, 1:] != 0).sum() if right else None)

    model = Decoder()
    return Job(model, step, sentences(), FIXED, torch.optim.AdamW(model.parameters(), lr=1e-2))


@case("weight")
def masked_tokens(right):
    def step(model, batch):
        (tokens,) = batch
        hidden = torch.rand(tokens.shape) < 0.4
        loss = F.cross_entropy(model(tokens.masked_fill(hidden, 11))[hidden], tokens[hidden])
        return Output(loss, weight=hidden.sum() if right else None)

    return Job(nn.Sequential(nn.Embedding(12, 5), mlp(5, 11)), step, loader(labels(11, 9)), FIXED)


def join_graphs(graphs):
    starts = np.cumsum([0] + [len(nodes) for nodes, _, _ in graphs]).tolist()
    nodes, edges, targets = zip(*graphs, strict=True)
    shifted = [each + start for each, start in zip(edges, starts, strict=False)]
    return torch.cat(nodes), torch.cat(shifted, 1), torch.cat(targets)


class GraphNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.message, self.update = nn.Linear(3, 3), mlp(3, 2)

    def forward(self, nodes, edges):
        return self.update(nodes.index_add(0, edges[1], self.message(nodes[edges[0]])))


@case("weight")
def graph_net(right):
    sizes = torch.randint(2, 9, (SAMPLES,)).tolist()
    graphs = [(torch.randn(n, 3), torch.randint(n, (2, 2 * n)), torch.randint(2, (n,))) for n in sizes]

    def step(model, batch):
        nodes, edges, targets = batch
        return Output(F.cross_entropy(model(nodes, edges), targets), weight=len(nodes) if right else None)

    return Job(GraphNet(), step, DataLoader(graphs, BATCH, collate_fn=join_graphs))


@case("padding")
def pooled_sentences(right):
    def step(model, tokens):
        kept = (tokens != 0 if right else torch.ones_like(tokens))[..., None]
        pooled = (model["embed"](tokens) * kept).sum(1) / kept.sum(1)
        return F.cross_entropy(model["head"](pooled), tokens[:, 0] % 3)

    return Job(nn.ModuleDict({"embed": nn.Embedding(11, 5), "head": mlp()}), step, sentences())


# Sums


@case("sum")
def vae(right):
    def step(model, batch):
        (x,) = batch
        mean, log_variance = model["encoder"](x).chunk(2, 1)
        decoded = model["decoder"](mean + torch.randn_like(mean) * (log_variance / 2).exp())
        divergence = (mean.square() + log_variance.exp() - 1 - log_variance).sum(1) / 2
        losses = ((decoded - x).square().sum(1) + divergence) / 10
        return whole_if(right, torch.sum, losses)

    return Job(nn.ModuleDict({"encoder": mlp(5, 4), "decoder": mlp(2, 5)}), step, loader(rows(5)), FIXED)


@case("sum")
def policy_gradient(right):
    def step(model, batch):
        states, rewards = batch
        policy = torch.distributions.Categorical(logits=model(states))
        actions = policy.sample()
        losses = -policy.log_prob(actions) * rewards.gather(1, actions[:, None])[:, 0]
        return losses.mean() if right else losses.sum()

    return Job(mlp(), step, loader(rows(5), rows(3)), UNEVEN)


@case("sum")
def gan(right):
    def critic(nets, batch):
        real = batch[0].requires_grad_()
        score, fake = nets["critic"](real), nets["generator"](torch.randn(len(real), 2)).detach()
        (slope,) = torch.autograd.grad(score.sum(), real, create_graph=True)
        return (F.softplus(-score) + F.softplus(nets["critic"](fake))).mean() + slope.square().sum(1).mean()

    def generator(nets, batch):
        losses = F.softplus(-nets["critic"](nets["generator"](torch.randn(len(batch[0]), 2))))
        return losses.mean() if right else losses.sum()

    nets = {"critic": mlp(5, 1), "generator": mlp(2, 5)}
    optimizers = {name: torch.optim.Adam(net.parameters(), lr=1e-2) for name, net in nets.items()}
    options = {**FIXED, "every": {"generator": 2}}
    return Job(nets, {"critic": critic, "generator": generator}, loader(rows(5)), options, optimizers)


# Losses of the whole batch


def collate_boxes(samples):
    return torch.stack([image for image, _ in samples]), [{"boxes": boxes} for _, boxes in samples]


def detection_loss(queries, targets):
    """Each box takes its nearest query. One term is a mean over boxes, and the other over queries."""
    errors, taken = [], torch.zeros_like(queries[..., 4])
    for index, target in enumerate(targets):
        error, nearest = (target["boxes"][:, None] - queries[index, :, :4]).abs().sum(2).min(1)
        errors.append(error)
        taken[index, nearest] = 1
    return torch.cat(errors).mean() + F.binary_cross_entropy_with_logits(queries[..., 4], taken)


@case("loss")
def detector(right):
    samples = [(image, torch.rand(int(torch.randint(1, 6, ())), 4)) for image in rows(5)]

    def step(model, batch):
        return whole_if(right, detection_loss, model(batch[0]).unflatten(1, (3, 5)), batch[1])

    return Job(mlp(5, 15), step, DataLoader(samples, BATCH, collate_fn=collate_boxes), FIXED)


@case("loss")
def ppo(right):
    def clipped(ratios, advantages):
        advantages = (advantages - advantages.mean()) / advantages.std()
        return -torch.minimum(ratios * advantages, ratios.clamp(0.8, 1.2) * advantages).mean()

    def step(model, batch):
        states, actions, advantages = batch
        return whole_if(
            right, clipped, 3 * (-F.cross_entropy(model(states), actions, reduction="none")).exp(), advantages
        )

    return Job(mlp(), step, loader(rows(5), labels(), rows()))


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(5, 3), nn.ModuleList(mlp() for _ in range(3))

    def forward(self, x):
        gates = self.router(x).softmax(1)
        gate, choice = gates.max(1)
        logits = x.new_zeros(len(x), 3)
        for number in choice.unique().tolist():
            logits[choice == number] = self.experts[number](x[choice == number])
        return logits * gate[:, None], gates


@case("loss")
def mixture_of_experts(right):
    def balanced(logits, gates, y):
        load = F.one_hot(gates.argmax(1), 3).to(gates.dtype).mean(0)
        return F.cross_entropy(logits, y) + 0.1 * (load * gates.mean(0)).sum()

    def step(model, batch):
        return whole_if(right, balanced, *model(batch[0]), batch[1])

    return Job(Experts(), step, loader(rows(5), labels()), FIXED)


@case("loss")
def batch_dice(right):
    def dice(chances, masks):
        return 1 - (2 * (chances * masks).sum() + 1) / ((chances + masks).sum() + 1)

    def step(model, batch):
        return whole_if(right, dice, model(batch[0]).sigmoid(), batch[1])

    return Job(nn.Conv2d(1, 1, 3, padding=1), step, loader(rows(1, 4, 4), labels(2, 1, 4, 4)), UNEVEN)


@case("loss")
def survival(right):
    def cox(risks, times):
        risks = risks[times.argsort(descending=True)]
        return (risks.logcumsumexp(0) - risks).mean()

    def step(model, batch):
        return whole_if(right, cox, model(batch[0])[:, 0], batch[1])

    return Job(mlp(5, 1), step, loader(rows(5), rows().exp()))


@case("loss")
def ranking(right):
    def pairwise(scores, relevance):
        return F.softplus(scores.T - scores)[relevance[:, None] > relevance].mean()

    def step(model, batch):
        return whole_if(right, pairwise, model(batch[0]), batch[1])

    return Job(mlp(5, 1, nn.Dropout(0.2)), step, loader(rows(5), rows()), FIXED)


@case("process")
def gathered_negatives(right):
    def step(model, batch):
        logits = model["image"](batch[0]) @ abreast.world().all_gather(model["text"](batch[1])).T
        return F.cross_entropy(logits, (abreast.position().offset + torch.arange(len(logits))) % logits.shape[1])

    model = nn.ModuleDict({"image": mlp(), "text": mlp(4)})
    return Job(model, step, loader(rows(5), rows(4)), {} if right else {"micro_batch_size": 2})


# State and hooks


class MoCo(nn.Module):
    def __init__(self):
        super().__init__()
        self.query = mlp()
        self.key = copy.deepcopy(self.query).requires_grad_(False)
        self.register_buffer("queue", F.normalize(torch.randn(2 * BATCH, 3)))

    @torch.no_grad()
    def follow(self):
        for key, query in zip(self.key.parameters(), self.query.parameters(), strict=True):
            key.lerp_(query, 0.1)

    def contrast(self, queries, keys):
        logits = torch.cat([(queries * keys).sum(1, keepdim=True), queries @ self.queue.clone().T], 1)
        self.queue.copy_(torch.cat([keys, self.queue[: -len(keys)]]))
        return -logits.log_softmax(1)[:, 0].mean()


@case("buffer")
def moco(right):
    def step(model, batch):
        model.follow()
        return whole_if(right, model.contrast, F.normalize(model.query(batch[0])), F.normalize(model.key(batch[1])))

    return Job(MoCo(), step, loader(rows(5), rows(5)), FIXED)


@case("resume")
def memory_bank(right):
    def step(model, batch):
        x, index = batch
        features = model(x)
        loss = F.cross_entropy(features @ model.bank.clone().T, index)
        model.bank[index] = F.normalize(features.detach())
        return loss

    model = mlp()
    model.register_buffer("bank", F.normalize(rows(3)), persistent=right)
    return Job(model, step, loader(rows(5), torch.arange(SAMPLES)), FIXED)


@case("state")
def truncated_rnn(right):
    def in_buffer(model, x):
        own = slice(abreast.position().offset, abreast.position().offset + len(x))
        out, hidden = model(x, model.hidden[:, own].clone())
        model.hidden[:, own] = hidden.detach()
        return F.mse_loss(out[:, :-1], x[:, 1:])

    def in_attribute(model, x):
        out, hidden = model(x, model.hidden)
        model.hidden = hidden.detach()
        return F.mse_loss(out[:, :-1], x[:, 1:])

    model = nn.GRU(3, 3, batch_first=True)
    if right:
        model.register_buffer("hidden", torch.zeros(1, BATCH, 3))
    else:
        model.hidden = None
    return Job(model, in_buffer if right else in_attribute, list(rows(5, 3).split(BATCH)), FIXED)


@case("state")
def distillation(right):
    def step(models, batch):
        student = models["student"]
        if not right:
            student.calls += 1
        temperature = 1 + 4 / (abreast.position().step + 1 if right else student.calls)
        target = (models["teacher"](batch[0]) / temperature).softmax(1)
        return F.kl_div((student(batch[0]) / temperature).log_softmax(1), target, reduction="batchmean")

    models = {"student": mlp(), "teacher": mlp().requires_grad_(False).eval()}
    models["student"].calls = 0
    return Job(models, step, loader(rows(5)), {}, torch.optim.SGD(models["student"].parameters(), lr=0.5))


@case("hook")
def clamped_gradients(right):
    model = mlp()
    for parameter in () if right else model.parameters():
        parameter.register_hook(lambda gradient: gradient.clamp(-0.03, 0.03))
    return Job(model, classify, loader(rows(5), labels()), {"clip": abreast.optim.ClipValue(0.03)} if right else {})
