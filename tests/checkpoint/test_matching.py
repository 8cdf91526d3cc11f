import pytest
import torch
from torch import nn

from abreast.checkpoint.matching import check_same_model
from abreast.errors import CheckpointError


def test_another_model_is_refused_with_each_difference():
    saved = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 1, bias=False)).state_dict() | {"old": torch.ones(1)}
    with pytest.raises(CheckpointError) as caught:
        check_same_model(saved, nn.Sequential(nn.Linear(4, 3), nn.Linear(3, 1).double()).state_dict())
    for difference in (
        "Only in the checkpoint: old",
        "Only in the model: 1.bias",
        "0.weight is (3, 2) in the checkpoint and (3, 4) in the model",
        "1.weight is torch.float32 in the checkpoint and torch.float64 in the model",
    ):
        assert difference in str(caught.value)


def test_layers_that_size_themselves_match_any_shape():
    check_same_model(nn.Linear(2, 3).state_dict(), nn.LazyLinear(3).state_dict())
    check_same_model({"a._extra_state": torch.ones(2)}, {"a._extra_state": torch.ones(1)})
    check_same_model({"min_val": torch.ones(2)}, {"min_val": torch.ones(0)})
