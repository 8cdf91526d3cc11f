"""A run's length in tokens, where the weights stay on the device."""

import pytest
import torch
import torch.nn.functional as F

import abreast
from tests.reference import make_loader, make_model, make_sgd
from tests.support.training import Records

pytestmark = pytest.mark.gpu(kind="cuda")


def step(model, batch):
    return abreast.Output(F.cross_entropy(model(batch[0]), batch[1], ignore_index=0), weight=(batch[1] != 0).sum())


@pytest.mark.parametrize("execution", ["eager", "no-read", "cuda-graph"])
def test_every_mode_ends_on_the_same_step(execution):
    loader, model, records = make_loader(80, dtype=torch.float32), make_model(dtype=torch.float32), Records()
    totals = torch.stack([(y != 0).sum() for _, y in loader]).cumsum(0).tolist()
    options = {"devices": 1, "execution": execution, "callbacks": [records], "progress": False}
    abreast.Trainer(model, make_sgd(model), step, **options).fit(loader, tokens=totals[6] + 1)
    assert [record["tokens"] for record in records.all if record["kind"] == "step"] == totals[:8]
