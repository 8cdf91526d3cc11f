"""Mid-epoch checkpoints of the first release, for data that is read in another way today.

Each folder in `released` holds the checkpoint of that release's `fit(name, 2, folder)`, and `batches.json` is
what its unbroken `fit(name, 8, None)` returned. Never make them again.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

import abreast
from abreast.data import Batches

STORED = Path(__file__).parent / "released"
X = torch.arange(16.0)[:, None]


class Bare(DataLoader):
    def __init__(self):
        self.dataset, self.sampler, self.batch_sampler, self.num_workers = X, None, None, 0

    def __iter__(self):
        return iter(X[torch.randperm(16)].split(4))

    def __len__(self):
        return 4


def prefetched():
    from torch_geometric.loader import PrefetchLoader

    return PrefetchLoader(DataLoader(X, 4, shuffle=True), "cpu")


def nodes():
    from torch_geometric.data import Data
    from torch_geometric.loader import NodeLoader
    from torch_geometric.sampler import BaseSampler, SamplerOutput

    none = torch.zeros(0, dtype=torch.long)

    class SeedsOnly(BaseSampler):
        def sample_from_nodes(self, index):
            return SamplerOutput(index.node, none, none, none, metadata=(index.input_id, None))

        sample_from_edges = None

    loader = NodeLoader(Data(X, none.view(2, 0)), SeedsOnly(), batch_size=4, shuffle=True)
    return Batches(loader, size=lambda batch: batch.batch_size)


def fit(name, steps, folder):
    """The batches of this call."""

    def step(model, batch):
        x = getattr(batch, "x", batch)
        seen.append(x.long().flatten().tolist())
        return model(x.double()).mean()

    seen, model = [], torch.nn.Linear(1, 1).double()
    trainer = abreast.Trainer(
        model, torch.optim.SGD(model.parameters(), 0.1), step, seed=0, progress=False, run_dir=folder
    )
    trainer.fit(
        {"bare": Bare, "prefetched": prefetched, "nodes": nodes}[name](), steps=steps, resume=folder is not None
    )
    return seen


@pytest.mark.filterwarnings("error::abreast.errors.AbreastWarning")
@pytest.mark.parametrize(
    "name", ["bare", *(pytest.param(name, marks=pytest.mark.backend) for name in ("prefetched", "nodes"))]
)
def test_a_released_run_goes_on_with_its_own_batches_through_later_resumes(name, tmp_path):
    folder = shutil.copytree(STORED / name, tmp_path / name)
    assert fit(name, 3, folder) + fit(name, 8, folder) == json.loads((STORED / "batches.json").read_text())[name][2:]
