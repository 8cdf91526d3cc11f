import hashlib
import json
import shutil
from collections import deque
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch

from abreast.checkpoint import resuming
from abreast.checkpoint.folder import RunFolder
from abreast.checkpoint.manifest import step_name, write_manifest
from abreast.checkpoint.writing import Writer
from abreast.comm import alone

CPU = torch.device("cpu")


def snapshot(step=1, weights=None, state=None, epoch=0):
    weights = {"w": torch.full((3,), float(step))} if weights is None else weights
    return {"step": step, "epoch": epoch, "weights": weights, "state": {} if state is None else state}


def write(run_dir, snapshot, *, keep=None, world=None, names=None):
    writer = Writer(RunFolder(run_dir), world or alone(CPU), keep=keep)
    try:
        writer.start(snapshot, names or [step_name(snapshot["step"])])
        return wait(writer)
    finally:
        writer.close()


def wait(writer):
    (write,) = writer.finished(wait=True)
    return write


def save(run_dir, snapshot, **options):
    assert write(run_dir, snapshot, **options).failure is None
    return Path(run_dir, "checkpoints", step_name(snapshot["step"]))


def newest(run_dir, world=None):
    return resuming.newest(RunFolder(run_dir), world or alone(CPU))


def listing(run_dir):
    return sorted(path.name for path in Path(run_dir, "checkpoints").iterdir())


def saved_steps(run_dir):
    return [int(name[5:]) for name in listing(run_dir) if name.startswith("step-")]


def truncate(path):
    path.write_bytes(path.read_bytes()[:-3])


def rewrite(path, name, text):
    """Replaces a file of a checkpoint, with checksums to match."""
    old = json.loads((path / "manifest.json").read_text())
    (path / name).write_text(text)
    (path / "manifest.json").unlink()
    contents = {name: (path / name).read_bytes() for name in old["files"]}
    files = {name: {"bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()} for name, data in contents.items()}
    write_manifest(path, {"step": old["step"], "epoch": old["epoch"]}, files)


def assert_identical(actual, expected):
    """The same types and the same bits, all the way down."""
    assert type(actual) is type(expected)
    if isinstance(expected, torch.Tensor):
        assert (actual.dtype, actual.shape, actual.layout) == (expected.dtype, expected.shape, expected.layout)
        assert _bits(actual) == _bits(expected)
    elif isinstance(expected, (np.ndarray, np.generic)):
        assert (actual.dtype, actual.shape, actual.tobytes()) == (expected.dtype, expected.shape, expected.tobytes())
    elif isinstance(expected, dict):
        assert_identical(list(actual.items()), list(expected.items()))
        assert getattr(actual, "default_factory", None) is getattr(expected, "default_factory", None)
    elif isinstance(expected, (list, tuple, deque)):
        assert getattr(actual, "maxlen", None) == getattr(expected, "maxlen", None)
        for one, other in zip(actual, expected, strict=True):
            assert_identical(one, other)
    elif isinstance(expected, (float, complex)):
        assert repr(actual) == repr(expected)
    else:
        assert actual == expected


def _bits(tensor):
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.detach().to_dense().reshape(-1))
    return flat.view(torch.uint8).tolist() if tensor.numel() else []


def fill(disk, spare=0):
    """Takes all the room on a small disk but `spare` bytes, and returns the file that holds it."""
    ballast = disk / "ballast"
    with suppress(OSError):  # a log may take a page meanwhile
        ballast.write_bytes(bytes(shutil.disk_usage(disk).free - spare))
    return ballast
