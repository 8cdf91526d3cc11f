"""Random classification problems, and any way of dealing them to batches and ranks."""

import copy
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import strategies as st


@dataclass
class Problem:
    scores: torch.Tensor
    target: torch.Tensor
    owners: list  # (rank, rows) for each batch; some ranks have none, and some batches are empty

    def through(self, metric, preds=None, target=None):
        """The value after each rank has updated its own copy and sent its state."""
        preds, target = self.scores if preds is None else preds, self.target if target is None else target
        ranks = [copy.deepcopy(metric) for _ in range(4)]
        for rank, rows in self.owners:
            ranks[rank].update(preds[rows], target[rows])
        total = copy.deepcopy(metric)
        for rank in ranks:
            arrived = copy.deepcopy(metric)
            arrived.load_state_dict(rank.state_dict())
            total.merge(arrived)
        return total.compute()


@st.composite
def problems(draw, task, least_classes=2, every_class=False):
    """Scores are logits on a coarse grid, so ties are common."""
    classes = 2 if task == "binary" else draw(st.integers(least_classes, 5))
    samples = draw(st.integers(classes if every_class else 1, 40))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**31)))
    shape = (samples,) if task == "binary" else (samples, classes)
    grid = draw(st.sampled_from([1, 3, 1000]))
    scores = (torch.randn(shape, generator=generator, dtype=torch.float64) * grid).round() / grid
    if task == "multiclass":
        target = torch.randint(
            classes if every_class else draw(st.integers(1, classes)), shape[:1], generator=generator
        )
        target[:classes] = torch.arange(classes) if every_class else target[:classes]
    else:
        target = (torch.rand(shape, generator=generator) < draw(st.sampled_from([0.1, 0.5]))).long()
        if every_class:
            target[0], target[1] = 0, 1
    cuts = [0, *sorted(draw(st.lists(st.integers(0, samples), max_size=6))), samples]
    return Problem(scores, target, [(draw(st.integers(0, 3)), slice(a, b)) for a, b in pairwise(cuts)])


def value_of(metric, preds, target):
    metric.update(preds, target)
    return metric.compute()


def close(expected):
    return pytest.approx(np.asarray(expected, dtype=float).tolist(), rel=0, abs=1e-9, nan_ok=True)


def plain(value):
    return list(value.values()) if isinstance(value, dict) else value
