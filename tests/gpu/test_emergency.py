"""A rank that is left on an accelerator saves the last finished step, although its next exchange is aborted."""

import pytest
import torch
from torch import nn

from abreast.errors import WorkerError
from tests.checkpoint.runs import trainer_for
from tests.emergency.faults import Faults, die, saved_weights
from tests.reference import assert_same_weights, make_loader, make_model


def test_the_survivor_of_rank_0_saves_weights_and_buffers(pair, tmp_path):
    def fit(steps, *callbacks, **options):
        trainer = trainer_for(*callbacks, model=make_model(nn.BatchNorm1d(8)), micro_batch_size=4, **options)
        trainer.fit(make_loader(), steps=steps)
        return trainer.model

    def die_later():
        if torch.accelerator.is_available():
            torch.accelerator.synchronize()  # so that step 3 is whole on the other rank
        die()

    with pytest.raises(WorkerError, match="Step 3 is saved"):
        fit(5, tmp_path / "run", Faults(tmp_path, [("on_step_start", 3, 0)], die_later), devices=pair)
    assert_same_weights(saved_weights(tmp_path / "run"), fit(3, None))
