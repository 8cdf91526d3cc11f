"""Batches that abreast cannot count or cut: objects, graphs, and what DataLoader subclasses yield."""

import warnings
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

import abreast
from abreast.data import Batches, Sharded, Zip
from abreast.data.transfer import cast_batch
from abreast.errors import AbreastWarning, DataError
from tests.data.support import CPU, pieces_of
from tests.data.test_background import in_thread
from tests.data.test_zip import trained
from tests.reference import assert_same_weights, make_data, make_loader, make_model, make_sgd, plain_loop

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:The data is already sharded")
X, Y = make_data(19).tensors


def step(model, batch):
    return F.cross_entropy(model(batch.x), batch.y)


def objects():
    return [SimpleNamespace(x=x, y=y) for x, y in make_loader(19)]


def reference(data, loss=step, model=None):
    model = model or make_model()
    plain_loop(model, make_sgd(model), data, 2, loss)
    return model


def test_a_batch_that_nothing_cuts_trains_and_its_unknown_weight_is_announced():
    weights, (text,) = trained(objects(), step)
    assert_same_weights(weights, reference(objects()))
    assert "cannot count the samples" in text and "weight=" in text
    assert trained(objects()[:1], step)[1] == []  # a single batch's weight cannot matter
    assert trained(Zip([objects()[:1], objects()[1:2]]), lambda model, pair: step(model, pair[1]))[1] == []
    for data, options in [(objects(), {"micro_batch_size": 4}), (Zip([objects()]), {"micro_batch_size": 4})]:
        with pytest.raises(DataError, match="Cannot tell how many samples"):
            trained(data, step, **options)
    with pytest.raises(DataError, match="Cannot tell how many samples"):
        pieces_of(Sharded(objects()), 2)  # the sizes weight the ranks' gradients


@pytest.mark.filterwarnings("error::abreast.errors.AbreastWarning")
def test_with_a_weight_its_loss_metrics_and_predictions_are_exact():
    def weighted(model, batch):
        preds = model(batch.x)
        return abreast.Output(F.cross_entropy(preds, batch.y), preds, batch.y.tolist(), weight=len(batch.y))

    model, metrics = make_model(), {"sum": lambda preds, target: float(sum(target))}
    trainer = abreast.Trainer(model, None, weighted, metrics=metrics, progress=False)
    expected = {"loss": F.cross_entropy(model(X), Y).item(), "sum": Y.sum().item()}
    assert trainer.evaluate(objects()) == pytest.approx(expected, abs=1e-12)
    torch.testing.assert_close(trainer.predict(objects(), lambda model, batch: model(batch.x)[:, :1]), model(X)[:, :1])
    assert trainer.predict(objects()[:2], lambda model, batch: batch.y.tolist()) == Y[:16].tolist()
    with pytest.warns(AbreastWarning, match="cannot count the samples"):
        abreast.Trainer(model, None, step, progress=False).evaluate(objects())


@pytest.mark.filterwarnings("ignore:These batches cannot be cut", "error:The data is declared Sharded")
def test_a_batch_that_cannot_be_cut_is_evaluated_whole():
    def weighted(model, batch):
        x, y = (batch["x"], batch["y"]) if isinstance(batch, dict) else (batch.x, batch.y)
        return abreast.Output(F.cross_entropy(model(x), y), model(x), weight=len(y))

    def run():
        counted = [{"x": x, "y": y, "scale": 1.0} for x, y in make_loader(19)]
        declared = Batches(objects(), size=lambda batch: len(batch.y))
        trainer = abreast.Trainer(make_model(), None, weighted, micro_batch_size=4, progress=False)
        found = []
        for data in ([SimpleNamespace(x=X, y=Y)], objects(), counted, declared):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                found.append((trainer.evaluate(data)["loss"], trainer.predict(data), [str(w.message) for w in caught]))
        shards = Sharded(lambda world: objects()[world.rank :: world.size])
        return found, trainer.evaluate(shards)["loss"]

    expected = make_model()(X).detach()
    for found, sharded in (run(), abreast.launch(run, devices=2)[0]):
        for loss, preds, _ in found:
            assert [loss, sharded] == pytest.approx([F.cross_entropy(expected, Y).item()] * 2, abs=1e-12)
            torch.testing.assert_close(preds, expected, rtol=0, atol=1e-12)
        assert found[0][2] == [] and "evaluated whole on one process" in found[1][2][0]


def test_memory_that_runs_out_for_a_whole_batch_is_an_error():
    def too_large(model, batch):
        raise torch.OutOfMemoryError("out of memory")

    trainer = abreast.Trainer(make_model(), None, too_large, micro_batch_size="auto", progress=False)
    with pytest.raises(torch.OutOfMemoryError, match="cannot be cut"):
        trainer.evaluate([{"x": X, "scale": 1.0}])


def test_a_subclass_that_skips_dataloaders_constructor_is_an_iterable():
    class Bare(DataLoader):
        def __init__(self): ...

        def __iter__(self):
            return iter(objects())

        def __len__(self):
            return 3

    assert_same_weights(trained(Bare(), step)[0], reference(objects()))


def gather(seeds, factor=1):
    return SimpleNamespace(x=X[seeds] * factor, y=Y[seeds])


class Mapping(DataLoader):
    def __iter__(self):
        return map(gather, super().__iter__())


class Wrapping(DataLoader):
    def _get_iterator(self):
        return (gather(seeds) for seeds in super()._get_iterator())


class OwnLoading(DataLoader):
    def __iter__(self):
        assert self.batch_sampler.batch_size == 8
        return (gather(seeds) for seeds in self.batch_sampler)


class Numbering(DataLoader):
    def __iter__(self):
        return (gather(seeds, k) for k, seeds in enumerate(super().__iter__(), 1))


class CountingPasses(DataLoader):
    passes = 0

    def __iter__(self):
        self.passes += 1
        return (gather(seeds, self.passes) for seeds in super().__iter__())


class Skipping(DataLoader):
    def __iter__(self):
        return (gather(seeds) for seeds in super().__iter__() if 0 not in seeds)


class Centring(DataLoader):
    def __iter__(self):
        return (SimpleNamespace(x=X[seeds] - X[seeds].mean(0), y=Y[seeds]) for seeds in super().__iter__())


class Sorting(DataLoader):
    def __iter__(self):
        return (gather(seeds.flip(0)) for seeds in super().__iter__())


class Prefetching(DataLoader):
    def __iter__(self):
        return map(gather, in_thread(super().__iter__()))


class OwnPrefetching(DataLoader):
    def __iter__(self):
        return map(gather, in_thread(self.batch_sampler))


@pytest.mark.parametrize("devices", [1, 2])
def test_subclasses_with_their_own_iterator_equal_the_plain_loop(devices):
    cut = [(Mapping, 0), (Wrapping, 0), (OwnLoading, 0), (Sorting, 0), (Mapping, 1)]
    whole = [Numbering, CountingPasses, Skipping, Centring, Prefetching, OwnPrefetching]
    cases = [*cut, *((kind, 0) for kind in whole)]

    def train_all():
        results = []
        for kind, workers in cases:
            sizes = []

            def noting(model, batch, sizes=sizes):
                sizes.append(len(batch.y))
                return abreast.Output(step(model, batch), weight=len(batch.y))

            loader = kind(range(19), 8, num_workers=workers)
            results.append((*trained(loader, noting, micro_batch_size=4 if devices == 1 else None), max(sizes)))
        return results

    results, *_ = abreast.launch(train_all, devices=devices)
    for (kind, _), (weights, warned, largest) in zip(cases, results, strict=True):
        assert_same_weights(weights, reference(kind(range(19), 8)))
        assert largest == (8 if kind in whole else 4), kind
        assert ["runs whole on one process" in text for text in warned] == [True] * (kind in whole), kind


@pytest.mark.filterwarnings("error::abreast.errors.AbreastWarning")
def test_a_subclass_counts_its_samples_by_their_indices_and_shuffles_alike_for_any_cut():
    model, loader = make_model(), Mapping(range(19), 8, shuffle=True)
    loss = abreast.Trainer(model, None, step, progress=False).evaluate(loader)["loss"]
    assert loss == pytest.approx(F.cross_entropy(model(X), Y).item(), abs=1e-12)
    assert_same_weights(trained(loader, step, micro_batch_size=3)[0], trained(loader, step)[0])
    assert type(loader.batch_sampler) is torch.utils.data.BatchSampler


def test_loading_a_subclasss_pieces_neither_ends_its_epoch_nor_hides_its_sampler():
    class Told(torch.utils.data.BatchSampler):
        def set_epoch(self, epoch):
            told.append(epoch)

    class Ending(DataLoader):
        def __iter__(self):
            yield from map(gather, super().__iter__())
            told.append("end")

    told = []
    batches = pieces_of(Ending(range(8), batch_sampler=Told(range(8), 4, False)), epoch=3, micro=2)
    assert [len(pieces) for pieces in batches] == [2, 2]
    assert told == [3, "end"]


def test_a_subclass_that_draws_for_each_piece_is_warned_of():
    class Noisy(DataLoader):
        def __iter__(self):
            return (gather(seeds, torch.rand(())) for seeds in super().__iter__())

    with pytest.warns(AbreastWarning, match="draws random numbers"):
        pieces_of(Noisy(range(8), 4), 2)


@pytest.mark.parametrize("mixes", [False, True])
def test_random_mixing_is_told_from_random_augmentation(mixes):
    class Augmenting(DataLoader):
        def __iter__(self):
            for seeds in super().__iter__():
                other = X[seeds][torch.randperm(len(seeds))] if mixes else torch.randn(len(seeds), 5)
                yield SimpleNamespace(x=X[seeds] + torch.rand(()) * other)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        (pieces,) = pieces_of(Augmenting(range(8), 8), micro=4)
    assert len(pieces) == (1 if mixes else 2)
    assert ["mixes the samples" in str(each.message) for each in caught] == [True] * mixes


class Nested:
    """As DETR's NestedTensor."""

    def __init__(self, tensors):
        self.tensors = tensors

    def to(self, device):
        return Nested(self.tensors.to(device))


class InPlace:
    def __init__(self, levels):
        self.levels = levels

    def to(self, device):
        self.levels = {name: [each.to(device) for each in values] for name, values in self.levels.items()}


def test_batch_objects_are_cast_like_tensors():
    single = X.float()
    loader = DataLoader(single, 8, collate_fn=lambda rows: Nested(torch.stack(rows)))
    weights, _ = trained(loader, lambda model, batch: model(batch.tensors).square().mean(), precision="fp64")
    assert_same_weights(weights, reference(single.double().split(8), lambda model, x: model(x).square().mean()))

    batch = [InPlace({"a": [Nested(single), Y]}), SimpleNamespace(x=single)]
    inner, plain = cast_batch(batch, torch.float64, CPU)
    assert [each.dtype for each in (inner.levels["a"][0].tensors, inner.levels["a"][1], plain.x)] == [
        torch.float64,
        torch.int64,
        torch.float64,
    ]
    assert batch[0].levels["a"][0].tensors is single and batch[1].x is single


@pytest.mark.backend
def test_torch_geometrics_loaders_equal_the_plain_loop_on_two_processes():
    from torch_geometric.data import Data
    from torch_geometric.loader import LinkLoader, NodeLoader, PrefetchLoader, RandomNodeLoader
    from torch_geometric.nn import SAGEConv
    from torch_geometric.sampler import BaseSampler, SamplerOutput

    edges = torch.randint(19, (2, 50), generator=torch.Generator().manual_seed(0))

    class AllNeighbours(BaseSampler):
        """The library's own sampler needs a compiled extension."""

        def around(self, seeds):
            edge = torch.isin(edges[1], seeds).nonzero()[:, 0]
            node = torch.tensor(list(dict.fromkeys([*seeds.tolist(), *edges[0, edge].tolist()])))
            self.places = torch.zeros(19, dtype=torch.long).index_put_((node,), torch.arange(len(node)))
            return node, *self.places[edges[:, edge]], edge

        def sample_from_nodes(self, index):
            return SamplerOutput(*self.around(index.node), metadata=(index.input_id, None))

        def sample_from_edges(self, index, neg_sampling=None):
            found = self.around(torch.cat([index.row, index.col]))
            pairs = self.places[torch.stack([index.row, index.col])]
            return SamplerOutput(*found, metadata=(index.input_id, pairs, index.label, None))

    def loss(model, batch):
        out = model(batch.x, batch.edge_index)
        if "edge_label_index" in batch:
            return out[batch.edge_label_index].prod(0).square().mean()
        return F.cross_entropy(out[: batch.batch_size], batch.y[: batch.batch_size])

    def make():
        torch.manual_seed(0)
        return SAGEConv(5, 3).double()

    def loaders(dtype):
        graph, sampler = Data(X.float().to(dtype), edges, y=Y), AllNeighbours()
        nodes = [NodeLoader(graph, sampler, batch_size=8, filter_per_worker=each) for each in (True, False)]
        links = LinkLoader(graph, sampler, batch_size=16, filter_per_worker=False, num_workers=1)
        return [nodes[0], PrefetchLoader(nodes[1], "cpu"), links]

    def train_all():
        models = [make() for _ in range(3)]
        for model, loader in zip(models, loaders(torch.float32), strict=True):
            with warnings.catch_warnings():
                warnings.simplefilter("error", AbreastWarning)
                abreast.Trainer(model, make_sgd(model), loss, precision="fp64", progress=False).fit(loader, epochs=2)
        return [model.state_dict() for model in models]

    for weights, loader in zip(abreast.launch(train_all, devices=2)[1], loaders(torch.float64), strict=True):
        assert_same_weights(weights, reference(loader, loss, make()))
    parts = RandomNodeLoader(Data(X, edges), num_parts=2)
    with pytest.warns(AbreastWarning, match="only the edges among its own nodes"):
        pieces_of(parts, micro=4)
    assert len(pieces_of(Batches(parts, size=lambda batch: 1))) == 2
