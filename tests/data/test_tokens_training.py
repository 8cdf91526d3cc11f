"""Training, evaluating and predicting with Tokens, against plain loops over the uncut batches."""

import copy
import random
import warnings

import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import accuracy_score
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, IterableDataset

import abreast
from abreast import BatchLoss, Output
from abreast.data import Sharded, Tokens
from abreast.errors import AbreastWarning, DataError
from tests.reference import assert_same_weights, make_sgd, plain_loop
from tests.strategies.together import Together

together = Together(3)
BUDGET = 48


def texts(count=34, seed=0):
    """In batches of 16 the last has two, so that a rank gets no piece."""
    generator = random.Random(seed)
    lengths = [min(24, 2 + int(generator.lognormvariate(1.5, 0.9))) for _ in range(count)]
    return [torch.tensor([generator.randint(1, 10) for _ in range(length)]) for length in lengths]


TEXTS = texts()
LENGTHS = [len(text) for text in TEXTS]


def pad(samples):
    return pad_sequence(samples, batch_first=True)


def loader(samples=TEXTS, collate=pad, **options):
    return DataLoader(samples, 16, collate_fn=collate, **options)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(TEXTS)


def network(dropout=0.0):
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(11, 6), nn.Dropout(dropout), nn.Tanh(), nn.Linear(6, 11)).double()


def token_loss(model, ids):
    return F.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten(), ignore_index=0)


def step(model, ids):
    return Output(token_loss(model, ids), weight=(ids[:, 1:] != 0).sum())


def pooled(model, ids):
    return (model(ids) * (ids != 0)[..., None]).sum(1) / (ids != 0).sum(1, keepdim=True)


def trainer_for(model, step=step, lengths=LENGTHS, **options):
    options = {"micro_batch_size": Tokens(BUDGET, lengths), "progress": False, "seed": 0, **options}
    return abreast.Trainer(model, options.pop("optimizer", None) or make_sgd(model), step, **options)


def check_fit(step=step, loss=token_loss, data=None, **options):
    model, expected, data = network(), network(), loader() if data is None else data
    with warnings.catch_warnings():
        warnings.simplefilter("error", AbreastWarning)
        trainer_for(model, step, **options).fit(data, epochs=2)
    plain_loop(expected, make_sgd(expected), data, 2, loss)
    assert_same_weights(model, expected)


def by_place(rows):
    """Changes with any change of the order."""
    return (rows.reshape(len(rows), -1).double().sum(1) * torch.arange(len(rows), device=rows.device).cos()).mean()


def ordered_loss(wrap, model, ids):
    def function(samples, tokens, items, sums):
        return by_place(samples) ** 2 + by_place(tokens) + by_place(torch.cat(items)) + (sums.sum() / 1000) ** 2

    logits, mask = model(ids), ids != 0
    items = [row[kept][::2] for row, kept in zip(logits, mask, strict=True)]
    return wrap(function, pooled(model, ids), logits[mask], items, logits[mask].sum())


def check_batch_loss(**options):
    def loss(model, ids):
        return ordered_loss(lambda function, *values: function(*values), model, ids)

    check_fit(lambda model, ids: ordered_loss(BatchLoss, model, ids), loss, **options)


def drop_some(samples):
    return pad([sample for sample in samples if sample[0] > 3])


def outputs(model, ids):
    logits, mask = model(ids), ids != 0
    return {"samples": pooled(model, ids), "tokens": logits[mask], "firsts": ids[:, 0].tolist(), "ids": ids}


def check_predictions(lengths, data, batches):
    model = network()
    found = abreast.Trainer(model, micro_batch_size=Tokens(BUDGET, lengths), progress=False).predict(data, outputs)
    expected = [outputs(model, ids) for ids in batches]
    for key in ("samples", "tokens"):
        torch.testing.assert_close(found[key], torch.cat([each[key] for each in expected]), rtol=0, atol=1e-12)
    assert found["firsts"] == [first for each in expected for first in each["firsts"]]
    assert [row[row != 0].tolist() for row in found["ids"]] == [r[r != 0].tolist() for ids in batches for r in ids]


def check_metrics(**options):
    def scored(model, ids):
        return Output(token_loss(model, ids), ids[ids != 0], ids[:, 0], (ids[:, 1:] != 0).sum())

    metrics = {"order": lambda preds, target: by_place(preds) + by_place(target)}
    row = trainer_for(network(), scored, len, metrics=metrics, **options).fit(loader(), loader(texts(20, 1)))[-1]
    for name, samples in (("order", TEXTS), ("val_order", texts(20, 1))):
        expected = by_place(torch.cat(samples)) + by_place(pad(samples)[:, 0])
        assert row[name] == pytest.approx(expected.item(), abs=1e-12)


def check_sam():
    model, expected = network(), network()
    trainer_for(model, optimizer=abreast.optim.SAM(make_sgd(model), rho=0.1)).fit(loader())
    optimizer = make_sgd(expected)
    for ids in loader():
        moved = copy.deepcopy(expected)
        gradients = torch.autograd.grad(token_loss(moved, ids), list(moved.parameters()))
        norm = torch.cat([each.flatten() for each in gradients]).norm()
        for parameter, gradient in zip(moved.parameters(), gradients, strict=True):
            parameter.data += 0.1 * gradient / norm
        gradients = torch.autograd.grad(token_loss(moved, ids), list(moved.parameters()))
        for parameter, gradient in zip(expected.parameters(), gradients, strict=True):
            parameter.grad = gradient
        optimizer.step()
    assert_same_weights(model, expected)


def check_several_optimizers():
    model, expected = network(), network()
    optimizers = {"first": make_sgd(model[0]), "last": make_sgd(model[3])}
    trainer_for(model, dict.fromkeys(optimizers, step), optimizer=optimizers).fit(loader())
    optimizers = make_sgd(expected[0]), make_sgd(expected[3])
    for ids in loader():
        for optimizer in optimizers:
            plain_loop(expected, optimizer, [ids], loss=token_loss)
    assert_same_weights(model, expected)


def check_own_loop():
    model, expected = network(), network()
    engine, optimizer = abreast.Engine(model, step=step, micro_batch_size=Tokens(BUDGET, LENGTHS)), make_sgd(model)
    for batch in engine.batches(loader()):
        engine.backward(batch)
        optimizer.step()
    plain_loop(expected, make_sgd(expected), loader(), loss=token_loss)
    assert_same_weights(model, expected)
    other = texts(9, 1)
    assert engine.evaluate(loader(other))["loss"] == pytest.approx(token_loss(expected, pad(other)).item(), abs=1e-9)
    engine.close()


def check_carried_state():
    def loss(model, ids, rows):
        now = pooled(model, ids)
        before, model.state[rows] = model.state[rows], now.detach()
        return (now - before / 2).square().mean()

    model, expected = network(), network()
    for each in (model, expected):
        each.register_buffer("state", torch.zeros(16, 11, dtype=torch.float64))
    trainer_for(model, lambda model, ids: loss(model, ids, abreast.position().rows)).fit(loader())
    plain_loop(expected, make_sgd(expected), loader(), loss=lambda model, ids: loss(model, ids, [*range(len(ids))]))
    assert_same_weights(model, expected)


def as_one_graph(graphs):
    """As PyTorch Geometric collates: the nodes are chained, and `batch` numbers their graphs."""
    return {"x": torch.cat(graphs), "batch": torch.repeat_interleave(torch.tensor([len(each) for each in graphs]))}


def graph_loss(model, graph):
    sums = torch.zeros(graph["batch"][-1] + 1, 11, dtype=torch.float64).index_add(0, graph["batch"], model(graph["x"]))
    return sums.tanh().mean()


CHECKS = {
    "graphs": lambda: check_fit(graph_loss, graph_loss, loader(collate=as_one_graph)),
    "sequence": check_fit,
    "stream": lambda: check_fit(data=loader(Stream()), lengths=len),
    "no-read": lambda: (check_fit(execution="no-read"), check_metrics(execution="no-read")),
    "batch loss": check_batch_loss,
    "batch loss and dropped samples": lambda: check_batch_loss(data=loader(collate=drop_some)),
    "predict": lambda: check_predictions(LENGTHS, loader(), loader()),
    "predict with dropped samples": lambda: check_predictions(len, *[loader(collate=drop_some)] * 2),
    "metrics": check_metrics,
    "SAM": check_sam,
    "several optimizers": check_several_optimizers,
    "own loop": check_own_loop,
    "carried state": check_carried_state,
}


def check_shards():
    shards = [TEXTS[:20], TEXTS[20:], []]
    union = [pad(TEXTS[:16] + TEXTS[20:]), pad(TEXTS[16:20])]
    check_predictions(len, Sharded(lambda world: loader(shards[world.rank])), union)


@pytest.mark.parametrize("name", CHECKS)
def test_one_process_equals_the_plain_loop(name):
    CHECKS[name]()


ON_RANKS = CHECKS | {"shards": check_shards, "fsdp": lambda: check_fit(strategy="fsdp")}


@pytest.mark.parametrize("name", [together.add(name, check) for name, check in ON_RANKS.items()])
def test_three_processes_equal_the_plain_loop(name, tmp_path_factory):
    together.check(name, tmp_path_factory)


def test_dropout_and_metrics_are_the_same_after_a_resume_on_another_process_count(tmp_path):
    def scored(model, ids):
        return Output(token_loss(model, ids), pooled(model, ids), weight=(ids[:, 1:] != 0).sum())

    def fit(steps, **options):
        model, metrics = network(0.3), {"order": lambda preds, target: by_place(preds)}
        trainer = trainer_for(model, scored, metrics=metrics, **options)
        return model, trainer.fit(loader(shuffle=True), steps=steps, resume="run_dir" in options)[-1]["order"]

    expected, metric = fit(6)
    fit(4, run_dir=tmp_path)
    model, resumed = fit(6, run_dir=tmp_path, devices=2)
    assert_same_weights(model, expected)
    assert resumed == pytest.approx(metric, abs=1e-9)


def test_a_sequence_is_not_applied_to_validation_data_of_the_same_size():
    shapes, model, other = [], network(), TEXTS[::-1]

    def noting(model, ids):
        shapes.append(ids.shape)
        return step(model, ids)

    row = trainer_for(model, noting).fit(loader(), loader(other))[-1]
    assert row["val_loss"] == pytest.approx(token_loss(model, pad(other)).item(), abs=1e-9)
    assert max(shape.numel() for shape in shapes) <= BUDGET


def test_ready_batches_are_validated_with_a_warning():
    model = network()
    with pytest.warns(AbreastWarning, match="whatever the budget"):
        row = trainer_for(model, lengths=len).fit(loader(), list(loader()))[-1]
    assert row["val_loss"] == pytest.approx(token_loss(model, pad(TEXTS)).item(), abs=1e-9)


def masked(model, ids):
    return model(ids)[ids > 5]


def test_rows_whose_order_is_unknown_are_refused_where_it_matters():
    def scored(model, ids):
        return Output(token_loss(model, ids), masked(model, ids).argmax(1), ids[ids > 5], (ids[:, 1:] != 0).sum())

    model, ids = network(), pad(TEXTS)
    with pytest.raises(DataError, match=r"predict got .* a list with an item for each sample"):
        trainer_for(model, lengths=len).predict(loader(), masked)
    with pytest.raises(DataError, match="A value of a BatchLoss"):
        trainer_for(model, lambda model, ids: BatchLoss(by_place, masked(model, ids))).fit(loader())
    with pytest.raises(DataError, match="depends on the order"):
        trainer_for(model, scored, len, metrics={"order": lambda preds, target: by_place(target)}).evaluate(loader())
    found = trainer_for(model, scored, len, metrics={"accuracy": accuracy_score}).evaluate(loader())
    assert found["accuracy"] == accuracy_score(ids[ids > 5], masked(model, ids).argmax(1))


def test_flattened_pieces_that_were_padded_to_a_multiple_get_the_datas_order():
    data = loader(collate=lambda samples: F.pad(pad(samples), (0, -max(map(len, samples)) % 8)))
    found = trainer_for(network(), lengths=len).predict(data, lambda model, ids: ids.flatten())
    assert found[found != 0].tolist() == torch.cat(TEXTS).tolist()


def test_a_sorted_piece_has_no_offset():
    with pytest.raises(RuntimeError, match=r"position\(\).rows"):
        trainer_for(network(), lambda model, ids: token_loss(model, ids) * abreast.position().offset).fit(loader())


@pytest.mark.parametrize(
    ("lengths", "loss"),
    [
        (LENGTHS[:16], token_loss),
        ([48] * 12 + [3] * 4, token_loss),
        ([24] * 4 + [8] * 12, lambda model, ids: model(ids).square().mean()),
    ],
    ids=["mixed", "the first pieces are alike", "equal counts"],
)
def test_a_forgotten_weight_is_warned_of(lengths, loss):
    samples = [(torch.arange(length) ** 2 + k) % 10 + 1 for k, length in enumerate(lengths)]
    with pytest.warns(AbreastWarning, match=r"Output\(loss, weight=...\)"):
        trainer_for(network(), loss, len).fit(loader(samples))


def with_padding(model, ids):
    return F.cross_entropy(model(ids).mean(1), ids[:, 0])


@pytest.mark.parametrize(("function", "causes"), [(step, ()), (token_loss, ("weight",)), (with_padding, ("padding",))])
def test_verify_names_the_cause(function, causes):
    verdict = trainer_for(network(0.2), function).verify(loader(shuffle=True), steps=2)
    assert (bool(verdict), verdict.equals_plain, verdict.causes) == (not causes, not causes, causes)
