import math

import pytest

from abreast.data.pieces import DataRank, make_batch


@pytest.mark.parametrize("ranks", [1, 2, 3, 5])
@pytest.mark.parametrize("micro", [None, 1, 2, 3, 7, 100])
def test_pieces_are_consecutive_near_equal_and_dealt_in_rounds(ranks, micro):
    def fetch(spans):
        return [lambda span=span: list(range(span.start, span.stop)) for span in spans]

    for size in range(1, 24):
        batches = [make_batch(4, size, fetch, DataRank(rank, ranks), micro) for rank in range(ranks)]
        count = min(size, ranks) if micro is None else math.ceil(size / micro)
        assert {(b.index, b.size, b.count, len(b.pieces)) for b in batches} == {
            (4, size, count, math.ceil(count / ranks))
        }
        dealt = [piece for pieces in zip(*(batch.pieces for batch in batches), strict=True) for piece in pieces]
        real, fillers = dealt[:count], dealt[count:]
        assert [(piece.number, piece.filler) for piece in real] == [(k, False) for k in range(count)]
        assert [i for piece in real for i in piece.load()] == list(range(size))
        assert all(piece.load() == list(range(piece.offset, piece.offset + piece.size)) for piece in dealt)
        assert max(piece.size for piece in real) - min(piece.size for piece in real) <= 1
        assert all(piece.filler and piece.load() == real[piece.number].load() for piece in fillers)
