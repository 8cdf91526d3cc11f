"""bitwise=True: the same bits on any number of processes."""

import random
import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import abreast
from abreast import optim
from abreast.data import Tokens
from abreast.errors import AbreastWarning, SetupError
from abreast.strategies import DDP, Strategy
from tests.reference import assert_same_weights, loss_of, make_loader, make_model, make_sgd
from tests.support.training import Records, fit
from tests.update.stateful import said

pytestmark = pytest.mark.filterwarnings("ignore:Step")
PRECISIONS = ["fp32", "bf16", "bf16-true", "bf16-master", "fp32", "fp16", "fp32", "fp64"]


def bits(value):
    """Tells -0.0 from 0.0, and takes a NaN for itself."""
    if isinstance(value, torch.Tensor):
        return value.dtype, value.to_dense().reshape(-1).contiguous().view(torch.uint8).numpy().tobytes()
    if isinstance(value, dict):
        return {key: bits(item) for key, item in value.items()}
    return [*map(bits, value)] if isinstance(value, (list, tuple)) else repr(value)


class Tagger(nn.Module):
    def __init__(self, sparse):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(23, 20, sparse=sparse), nn.BatchNorm1d(20)
        self.layer = nn.TransformerEncoderLayer(20, 2, 37, dropout=0.1, activation=F.silu, batch_first=True)
        self.rare, self.head = nn.Linear(20, 20), nn.Linear(20, 23)
        self.dead = nn.Parameter(torch.ones(3))

    def forward(self, words):
        x = self.layer(self.norm(self.embedding(words).mT).mT)
        x = self.rare(x) if words[0, 0] < 5 else x
        return self.head(x) + (self.dead * -0.0).sum()


def tagging(model, batch):
    (words,) = batch
    if abreast.position()[::3] == (1, 1, False):  # piece 1 of step 1
        return None
    loss = F.cross_entropy(model(words).float().mT, words.roll(1, 1), ignore_index=0)
    logs = {"third": loss.detach().double() / 3} | ({"rare": 0.1} if words[0, 0] < 5 else {})
    return abreast.Output(loss, weight=words.count_nonzero() / 7, logs=logs)


def texts(samples, batch_size):
    words = torch.randint(23, (samples, 6), generator=torch.Generator().manual_seed(samples))
    return DataLoader(TensorDataset(words), batch_size, shuffle=True)


def train(draw, devices, transport="auto", steps=5, **options):
    """Batches of 7 pieces and then of 1 or 2."""
    pick, records = random.Random(draw).choice, Records()
    torch.manual_seed(0)
    model = Tagger(sparse=draw == 4)
    kind = [torch.optim.AdamW, torch.optim.RMSprop, lambda p: optim.SAM(torch.optim.Adam(p))][draw % 3]
    optimizer = make_sgd(model) if draw % 4 == 0 else kind(model.parameters())
    trainer = abreast.Trainer(
        model,
        optimizer,
        tagging,
        devices=devices,
        strategy=DDP(transport=transport),
        precision=PRECISIONS[draw],
        micro_batch_size=3,
        clip=[0.1, None, optim.ClipNorm(0.1, order=1)][draw % 3],
        callbacks=[records],
        seed=0,
        progress=False,
        bitwise=True,
        **options,
    )
    trainer.fit(texts(pick([42, 45]), 20), texts(17, 11), steps=steps, resume="run_dir" in options)
    losses = [records.column(name) for name in ("loss", "third", "rare", "grad_norm")]
    return bits([model.state_dict(), optimizer.state_dict()["state"], trainer.history]), bits(losses)


@pytest.fixture(scope="module")
def alone():
    return [train(draw, 1) for draw in range(len(PRECISIONS))]


@pytest.mark.parametrize("devices", [2, 3, 4])
def test_any_count_and_transport_end_with_the_bits_of_one_process(alone, devices):
    draws = range(len(PRECISIONS)) if devices == 3 else range(2)
    cases = [(draw, transport) for draw in draws for transport in ("auto", "torch")[: 1 + (draw in (0, 1, 2, 4))]]
    main, *others = abreast.launch(lambda: [train(draw, devices, how) for draw, how in cases], devices=devices)
    for index, (draw, _) in enumerate(cases):
        assert main[index] == alone[draw], cases[index]
        assert all(other[index][0] == alone[draw][0] for other in others), cases[index]


class Pairing(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = make_model(nn.Dropout(0.2)), make_model(nn.BatchNorm1d(8), seed=1)
        self.heat = nn.Parameter(torch.tensor(0.3, dtype=torch.float64))


def contrast(model, batch):
    heat = model.heat.exp()

    def loss(a, b):
        return F.cross_entropy(a @ b.T * heat + model.left[0].bias.mean() * b[:, 0], torch.arange(len(a)))

    return abreast.BatchLoss(loss, model.left(batch[0]).T.contiguous().T, model.right(batch[0]))


def with_batch_loss(devices, bitwise=True):
    """Batches of 5 pieces and of 1."""
    model = Pairing()
    data = make_loader(23, 20), make_loader(14, 11)
    history = fit(model, None, contrast, (devices, 4), *data, bitwise=bitwise).history
    return model.state_dict(), list(history)


def with_tokens(devices):
    def step(model, words):
        loss = F.cross_entropy(model(words).mT, words.roll(1, 1), ignore_index=0)
        return abreast.Output(loss, weight=words.count_nonzero())

    torch.manual_seed(0)
    model, samples = Tagger(sparse=False), [torch.randint(1, 23, (2 + 7 * k % 13,)) for k in range(30)]
    data = DataLoader(samples, 16, shuffle=True, collate_fn=partial(nn.utils.rnn.pad_sequence, batch_first=True))
    history = fit(model, None, step, (devices, Tokens(32, len)), data, data, clip=0.1, bitwise=True).history
    return model.state_dict(), list(history)


def refusal_of_shards():
    data = make_loader().dataset
    with pytest.raises(SetupError, match="already sharded"), warnings.catch_warnings():
        warnings.simplefilter("ignore", AbreastWarning)
        fit(make_model(), layout=(3, 2), data=DataLoader(data, 4, sampler=DistributedSampler(data, 3, 0)), bitwise=True)


def warning_of_a_switched_layer():
    def step(model, batch):
        model[0].kind = "full" if abreast.position().piece == 1 else model[0].kind
        return loss_of(model, batch)

    model = make_model()
    model[0].kind, model[0].owner = "sparse", f"rank {abreast.world().rank}"
    with said() as texts:
        fit(model, step=step, layout=(3, 2), bitwise=True)
    assert ["'0.kind' differently" in text for text in texts] == [True] * abreast.world().is_main


def test_a_batch_loss_and_tokens_keep_the_bits_and_sharded_data_is_refused():
    def run(devices):
        return bits([with_batch_loss(devices), with_tokens(devices)])

    ranks = abreast.launch(lambda: (run(3), refusal_of_shards(), warning_of_a_switched_layer()), devices=3)
    assert [each for each, *_ in ranks] == [run(1)] * 3
    assert_same_weights(with_batch_loss(1)[0], with_batch_loss(1, bitwise=False)[0])


def test_a_resume_on_other_counts_keeps_the_bits_and_the_thread_count(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    unbroken = train(6, 1)
    train(6, 1, steps=1, run_dir=tmp_path)
    monkeypatch.delenv("OMP_NUM_THREADS")
    assert train(6, 1)[0] != unbroken[0], "the thread count should matter to this model"
    train(6, 3, steps=4, run_dir=tmp_path)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    with pytest.warns(AbreastWarning, match="goes on with 2, not with OMP_NUM_THREADS=1"):
        assert train(6, 1, run_dir=tmp_path)[0] == unbroken[0]


def test_the_bits_are_those_of_a_plain_accumulation_loop():
    data, plain = make_loader(40, 20, torch.float32), make_model(dtype=torch.float32)
    optimizer = make_sgd(plain, foreach=False)
    for x, y in data:
        optimizer.zero_grad()
        for piece in zip(x.split(4), y.split(4), strict=True):
            (loss_of(plain, [part.clone() for part in piece]) * (4 * (1 / 20))).backward()
        optimizer.step()
    model = make_model(dtype=torch.float32)
    fit(model, make_sgd(model, foreach=False), layout=(3, 4), data=data, epochs=1, bitwise=True)
    assert bits(model.state_dict()) == bits(plain.state_dict())


def test_torchs_settings_hold_during_the_call_and_come_back(monkeypatch):
    def settings():
        return torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()

    def step(model, batch):
        seen.add(settings())
        torch.set_num_threads(3)
        return loss_of(model, batch)

    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    seen, before = set(), settings()
    fit(make_model(), step=step, layout=(1, 8), epochs=1, bitwise=True)
    assert (seen, settings()) == ({(2, True)}, before)


def test_weights_at_odd_addresses_are_moved_unless_they_overlap():
    model, memory = nn.Linear(5, 3), torch.rand(40)
    model.weight.data, model.bias.data = memory[1:16].view(3, 5), memory[17:20]
    model.alias = nn.Parameter(memory[18:21], requires_grad=False)
    abreast.Engine(model, make_sgd(model), loss_of, devices=1, micro_batch_size=2, bitwise=True).close()
    assert model.weight.data_ptr() % 64 == 0
    assert torch.equal(model.weight.flatten(), memory[1:16])
    assert model.alias.data_ptr() == model.bias.data_ptr() + 4


def test_a_resume_with_other_pieces_or_without_the_mode_warns(tmp_path):
    def run(size, steps, bitwise=True):
        model = make_model()
        options = {"devices": 1, "micro_batch_size": size, "run_dir": tmp_path, "progress": False, "bitwise": bitwise}
        abreast.Trainer(model, make_sgd(model), loss_of, **options).fit(make_loader(), steps=steps, resume=True)

    run(4, 1)
    with pytest.warns(AbreastWarning, match="had the micro_batch_size 4 and now has 2"):
        run(2, 2)
    with pytest.warns(AbreastWarning, match="goes on without it"):
        run(2, 3, bitwise=False)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_gives_the_same_bits_in_its_first_calls_as_later():
    def gelu(x):
        return x * 0.5 * (1.0 + torch.tanh(0.79788456 * x * (1 + 0.044715 * x * x)))

    def run(function):
        model = make_model(dtype=torch.float32)
        data = make_loader(dtype=torch.float32)
        fit(model, None, lambda m, b: F.cross_entropy(function(m(b[0])), b[1]), (1, 4), data, bitwise=True)
        return bits(model.state_dict())

    assert run(torch.jit.script(gelu)) == run(gelu)


def gathering(model, batch):
    return abreast.world().all_gather(model(batch[0])).mean()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"layout": (1, None)}, "Set micro_batch_size to a number"),
        ({"layout": (1, "auto")}, "Set micro_batch_size to a number"),
        ({"strategy": "fsdp"}, "the strategy 'fsdp'"),
        ({"strategy": "torch-ddp"}, "the strategy 'torch-ddp'"),
        ({"strategy": "dp"}, "the strategy 'dp'"),
        ({"strategy": Strategy()}, "the strategy 'custom'"),
        ({"execution": "no-read"}, "execution='no-read'"),
        ({"compile": True}, "compiled"),
        ({"model": abreast.sync_batchnorm(make_model(nn.BatchNorm1d(8)))}, "sync_batchnorm"),
        ({"step": gathering}, "gathers or reduces"),
    ],
)
def test_what_cannot_keep_the_bits_is_refused_before_any_update(options, words):
    options = {"model": make_model(), "layout": (1, 8), **options}
    before = bits(options["model"].state_dict())
    with pytest.raises(SetupError, match=words):
        fit(**options, bitwise=True)
    assert bits(options["model"].state_dict()) == before


@pytest.mark.parametrize("last_bit", [False, True])
def test_verify_compares_hashes_in_the_trainers_precision(last_bit):
    def step(model, batch):
        x, y = batch
        nudged = last_bit and abreast.world().size > 1 and x.dtype is torch.float32
        return loss_of(model, (x.nextafter(x + 1) if nudged else x, y))

    model = make_model(nn.Dropout(0.1), dtype=torch.float32)
    trainer = abreast.Trainer(model, make_sgd(model), step, micro_batch_size=3, bitwise=True, progress=False)
    verdict = trainer.verify(make_loader(dtype=torch.float32), steps=2)
    assert (bool(verdict), verdict.causes, verdict.step) == ((False, ("bits",), 1) if last_bit else (True, (), None))
    assert ("has another hash" if last_bit else "also after a resume: hash") in " ".join(verdict.report.split())
