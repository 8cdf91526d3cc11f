"""Worker processes on an imitation of macOS."""

import sys

import pytest
import torch

import abreast
from abreast import comm
from abreast.launcher import plan_for, run_workers, to_caller
from abreast.strategies.needs import Needs
from tests.launcher import jobs
from tests.reference import assert_same_weights
from tests.support.processes import run
from tests.systems import imitation

pytestmark = pytest.mark.backend


def script(folder):
    """All in one call, since here each worker imports torch itself."""

    def work(large, text):
        model = jobs.fit(jobs.make_trainer(run_dir=folder))
        to_caller(text)
        return model, large + 1, comm.transport_name(abreast.world())

    large, text, heard = torch.arange(imitation.LARGEST_CALL // 8 + 1), "x" * (imitation.LARGEST_CALL + 1), []
    plan, parts = plan_for(["cpu"] * 2, Needs()), {"large": large, "text": text}
    results = run_workers(plan, lambda parts: work(**parts), parts, on_message=heard.append)
    assert len(results) == 2 and heard.count(text) == 2
    for model, returned, transport in results:
        assert_same_weights(model, jobs.plain_weights())
        assert torch.equal(returned, large + 1) and transport == "gloo"


def test_workers_train_and_exchange_more_than_one_call_can_carry_and_lose_no_descriptor(tmp_path):
    code = f"from tests.systems.test_macos import script; script({str(tmp_path / 'run')!r})"
    run([sys.executable, "-c", code], env=imitation.environment("macos", tmp_path), timeout=220)
    assert list(tmp_path.glob("site/sent-*")) and not (tmp_path / "site" / "lost").exists()
