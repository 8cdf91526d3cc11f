from itertools import islice

import pytest
import torch
from torch.utils.data import DataLoader

from abreast.data import Sharded
from abreast.errors import AbreastWarning, DataError
from tests.data.support import Noisy, ids_of, in_order, on_threads, open_feed, pieces_of, read
from tests.data.test_streams import Resumable

pytestmark = pytest.mark.filterwarnings("ignore:The data is already sharded")


def shard(world, lengths=(3, 0, 5)):
    return [torch.arange(2 + world.rank) + 100 * world.rank + 10 * k for k in range(lengths[world.rank])]


@pytest.mark.parametrize("micro", [None, 1, 3])
def test_uneven_shards_are_united_and_idle_ranks_get_real_fillers(micro):
    def run(world):
        with open_feed(Sharded(shard), world) as feed:
            assert feed.length is None
            return [batch.recut(micro) for batch in feed.batches(0, micro_batch_size=lambda: None)]

    by_rank = on_threads(3, run)
    for k, batches in enumerate(zip(*by_rank, strict=True)):
        expected = [10 * k, 10 * k + 1] * (k < 3) + [200 + 10 * k + i for i in range(4)]
        assert len({(b.index, b.size, b.count, len(b.pieces)) for b in batches}) == 1
        real = [piece for batch in batches for piece in batch.pieces if not piece.filler]
        assert (batches[0].index, batches[0].size) == (k, len(expected))
        assert [piece.number for piece in real] == list(range(batches[0].count))
        assert [i for piece in real for i in piece.load().tolist()] == expected
        assert all(piece.load()[0] == expected[piece.offset] for piece in real)
        assert all(0 < len(piece.load()) == piece.size <= (micro or 4) for batch in batches for piece in batch.pieces)
    assert len(by_rank[1]) == 5


def test_sharded_data_resumes_past_the_end_of_a_short_shard():
    assert ids_of(Sharded(shard), 3, start=4) == [[240, 241, 242, 243]]


def test_each_shard_has_its_own_randomness():
    ((first, second),) = pieces_of(Sharded(DataLoader(Noisy(), 12)), 2)
    assert not {value for row in first for value in row[1:]} & {value for row in second for value in row[1:]}


def test_each_rank_resumes_from_its_own_state_and_another_process_count_is_reported():
    data = Sharded(lambda world: DataLoader(Resumable(), 2 + world.rank))

    def first_part(world):
        with open_feed(data, world) as feed:
            batches = feed.batches(0, micro_batch_size=lambda: None)
            list(islice(batches, 2))
            return feed.state_dict()

    def rest(world):
        with open_feed(data, world) as feed:
            feed.load_state_dict(state)
            return read(feed, start=2)

    state = on_threads(2, first_part)[0]
    resumed, whole = in_order(on_threads(2, rest)), pieces_of(data, 2)
    assert [[p["values"] for p in batch] for batch in resumed] == [[p["values"] for p in batch] for batch in whole[2:]]
    assert [piece["made"][0] for piece in resumed[0]] == [1, 1]
    with pytest.warns(AbreastWarning, match="in 2 shard"):
        on_threads(1, rest)


def test_shards_that_are_all_empty_or_all_the_same_are_reported():
    with pytest.raises(DataError, match="empty"):
        ids_of(Sharded([]), 2)
    with pytest.warns(AbreastWarning, match="every rank's first batch is the same"):
        ids_of(Sharded([torch.arange(3)]), 2)
