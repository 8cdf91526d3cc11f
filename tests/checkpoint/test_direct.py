"""Where a host has several ranks, a large state goes into its files without a copy in memory."""

import errno
import os
from types import SimpleNamespace

import pytest
import torch

from abreast.checkpoint import staging
from abreast.checkpoint.folder import RunFolder
from abreast.checkpoint.manifest import step_name
from abreast.checkpoint.reading import read
from abreast.checkpoint.writing import Writer
from abreast.comm import alone
from tests.checkpoint.helpers import CPU, listing, snapshot, wait


@pytest.fixture
def run(tmp_path, monkeypatch):
    """`save(step)` changes the tensors as soon as training would go on, and checks what was written."""
    copies, copy, world = [], staging.StagingBuffer.copy, alone(CPU)
    monkeypatch.setattr(staging, "MIN_DIRECT_BYTES", 1000)
    monkeypatch.setattr(staging, "GRACE_SECONDS", 1000)
    monkeypatch.setattr(staging.StagingBuffer, "copy", lambda self, tensors: copies.append(1) or copy(self, tensors))
    monkeypatch.setattr(world, "local_size", 2)
    writer = Writer(RunFolder(tmp_path), world)

    def save(step, **options):
        matrix, complex_ = torch.randn(30, 40), torch.randn(9, dtype=torch.complex64)
        weights = {"w": matrix, "tied": matrix, "turned": matrix.T, "half": matrix.bfloat16(), "none": matrix[:0]}
        state = {"conjugate": complex_.conj(), "count": torch.tensor(step), "scale": torch.nn.Parameter(matrix[0])}
        expected = [{name: value.detach().clone() for name, value in part.items()} for part in (weights, state)]
        writer.start(snapshot(step, weights, state), [step_name(step)], **options)
        matrix.zero_()
        if (failure := wait(writer).failure) is None:
            saved = read(tmp_path / "checkpoints" / step_name(step))
            torch.testing.assert_close([dict(saved["weights"]), saved["state"]], expected, rtol=0, atol=0)
        return failure

    yield SimpleNamespace(save=save, copies=copies)
    writer.close()


def test_the_files_hold_the_values_of_the_moment_of_the_save(run):
    assert run.save(1) is None and not run.copies


def test_a_slow_file_system_gets_a_copy_in_memory_from_then_on(run, monkeypatch, tmp_path):
    monkeypatch.setattr(staging, "GRACE_SECONDS", -1)
    assert run.save(1, last=True) is None and not run.copies
    assert run.save(2) is None and len(run.copies) == 1
    monkeypatch.setattr(staging, "GRACE_SECONDS", 1000)
    assert run.save(3) is None and len(run.copies) == 2
    assert listing(tmp_path) == [step_name(step) for step in (1, 2, 3)]


def test_a_failure_is_reported_and_leaves_nothing(run, monkeypatch, tmp_path):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    assert run.save(1) is None
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        assert "No space left" in run.save(2)
    assert listing(tmp_path) == [step_name(1)]
    assert run.save(3) is None
