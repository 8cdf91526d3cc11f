"""Batches that a hand-written loop passes straight to the Engine, such as samples of a replay buffer."""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from abreast import tree
from abreast.comm import World
from abreast.data.checks import is_factory
from abreast.data.collated import ADVICE
from abreast.data.feed import Feed
from abreast.data.pieces import Batch
from abreast.data.tokens import NEEDS_SAMPLES, Tokens
from abreast.data.transfer import to_device
from abreast.data.wrappers import Batches, Data, Sharded, unwrap
from abreast.data.zipped import Zip
from abreast.errors import DataError, SetupError
from abreast.update.no_data import NoDataFeed
from abreast.update.runner import ModelRunner

Leaves = dict[str, Any]
"""A batch's tensors, arrays and plain values, by their path in it."""
ROUNDING = 64
"""By how many units in the last place two ranks' floats may differ."""
OWN_ADVICE = (
    "Give each part one row for each sample. Join a list of samples with torch.utils.data.default_collate, and a tuple "
    "of rows with torch.stack or torch.cat. Pass a number through the step, as with functools.partial. For parts of "
    "different lengths, pass abreast.data.Batches(batch, size=..., cut=...)."
)


class OwnBatches:
    def __init__(self, runner: ModelRunner) -> None:
        self._runner = runner
        self._slot: list[Any] = [None, None]
        """The batch comes first. A feed warns of a list whose only batch has one sample, and that may be chance."""
        self._feed: Feed | None = None
        """It reads `_slot`, and is kept because it learns from one batch how to cut the next."""

    def cut(self, given: Any) -> Batch:
        """Collective. Returns this rank's pieces of `given`, which may be wrapped in `Sharded` or `Batches`."""
        runner = self._runner
        batch, sharded, declared = unwrap(given)
        if sharded and is_factory(batch):
            batch, _, inner = unwrap(batch(runner.mesh.data))
            declared = declared or inner
        if isinstance(batch, (DataLoader, Dataset, Iterator, Zip)):
            raise TypeError(
                f"The Engine takes one batch at a time, not a {type(batch).__name__}. Write `for batch in "
                "engine.batches(loader): engine.update(batch)`."
            )
        if isinstance(runner.state.micro_batch_size, Tokens) and batch is not None:
            raise DataError(NEEDS_SAMPLES)
        leaves = leaves_of(batch)
        _refuse_graphs(leaves)
        alike = runner.mesh.model if sharded else runner.world  # the ranks of one replica always need the same batch
        if runner.world.size > 1 and not _is_identical(leaves, sharded, alike, runner.world):
            _refuse_more_than_rounding(leaves, alike, runner)
            if alike.size > 1:
                batch = alike.broadcast_object(to_device(batch, torch.device("cpu")) if alike.is_main else None)
        if batch is None and not sharded:
            return self._first_of(NoDataFeed(runner))
        if not sharded and declared is None:
            self._slot[0] = batch
            self._feed = self._feed or runner.feed(self._slot, training=True)
            return self._first_of(self._feed)
        data: Data = [] if batch is None else [batch, None]
        if declared:
            data = Batches(data, size=declared.size, cut=declared.cut)  # type: ignore[arg-type]
        feed = runner.feed(Sharded(data) if sharded else data, training=True)  # type: ignore[arg-type]
        refuse_shards_if_bitwise(feed, runner)
        return self._first_of(feed)

    def _first_of(self, feed: Feed) -> Batch:
        try:
            return next(feed.batches(0, micro_batch_size=lambda: self._runner.state.micro_batch_size))
        except DataError as error:
            error.args = (str(error).replace(ADVICE, OWN_ADVICE),)  # there is no loader here to change
            raise


def refuse_shards_if_bitwise(feed: Feed, runner: ModelRunner) -> None:
    if runner.state.config.bitwise and feed.traits()["shards"] > 1:
        feed.close()
        raise SetupError(
            "bitwise=True cannot hold, because the data is already sharded and so the batch depends on the number "
            "of processes. Pass the whole data, with no DistributedSampler or Sharded, or leave `bitwise` out."
        )


def leaves_of(batch: Any) -> Leaves:
    found: Leaves = {}
    inside: set[int] = set()

    def visit(node: Any, path: str) -> None:
        if type(node) in tree.SCALAR_TYPES or isinstance(node, Tensor):
            found[path] = node
        elif hasattr(type(node), "__array_interface__") or hasattr(type(node), "__array__"):
            if (array := np.asarray(node)).dtype == object:
                visit(array.tolist(), path)
            else:
                found[path] = array
        elif id(node) not in inside and not isinstance(node, (type, nn.Module)):  # an object may refer to its owner
            tree.check_batch_depth(len(inside))
            inside.add(id(node))
            if isinstance(node, (Mapping, Sequence)):
                for key, value in node.items() if isinstance(node, Mapping) else enumerate(node):
                    visit(value, f"{path}[{key!r}]")
            else:
                for name, value in tree.attributes(node).items():
                    visit(value, f"{path}.{name}")
            inside.remove(id(node))

    visit(batch, "batch")
    return found


def _refuse_graphs(leaves: Leaves) -> None:
    """Each rank would send only its own pieces' gradient back through the graph, and nothing would sum those."""
    for path, leaf in leaves.items():
        if isinstance(leaf, Tensor) and leaf.grad_fn is not None:
            raise DataError(
                f"{path} was computed from tensors that require gradients, but a batch is only data. Compute it "
                "under torch.no_grad() or call .detach() on it. If it is meant to be trained, compute it in the step."
            )


def _is_identical(leaves: Leaves, sharded: bool, alike: World, world: World) -> bool:
    """Each rank trains on its share of its own copy, so copies that differ would make a batch that nobody passed."""
    checksum = sum(map(_checksum, leaves.items())) if alike.size > 1 else 0
    kinds, checksums = zip(*world.all_gather_object((sharded, checksum)), strict=True)
    if len(set(kinds)) > 1:
        raise DataError("Only some ranks wrap their batch in Sharded. A rank that has no batch passes Sharded(None).")
    return all(each == checksums[rank - rank % alike.size] for rank, each in enumerate(checksums))


def _refuse_more_than_rounding(leaves: Leaves, alike: World, runner: ModelRunner) -> None:
    paths = runner.world.all_gather_object(_first_difference(leaves, alike))
    if (rank := next((rank for rank, path in enumerate(paths) if path), None)) is not None:
        raise DataError(
            f"The ranks passed different batches in step {runner.state.step + 1}: {paths[rank]} on rank {rank} is not "
            f"that of rank {rank - rank % alike.size}. Every rank passes the whole batch, and the Engine shares it "
            "out. Seed the environment and the sampling alike on all ranks, or send one rank's batch with "
            "engine.world.broadcast_object(batch). If each rank is meant to have its own, pass "
            "abreast.data.Sharded(batch)."
        )


def _checksum(item: tuple[str, Any]) -> int:
    """It covers every value. A sample of them would miss one reward or one priority."""
    path, leaf = item
    if isinstance(leaf, Tensor):
        flat = _on_host(leaf).reshape(-1)
        flat = flat if flat.stride() == (1,) else flat.clone(memory_format=torch.contiguous_format)
        values = flat.view(torch.uint8).numpy().data
    elif isinstance(leaf, np.ndarray):
        values = memoryview(leaf.tobytes())
    else:
        return zlib.crc32(f"{path} {leaf!r}".encode())
    return zlib.crc32(values, zlib.crc32(f"{path} {leaf.dtype} {leaf.ndim and len(leaf)}".encode()))


def _on_host(tensor: Tensor) -> Tensor:
    tensor = tensor.detach().cpu()
    if tensor.is_nested:
        return torch.cat([part.reshape(-1) for part in tensor.unbind()])
    if tensor.layout is not torch.strided:
        entries = tensor.to_sparse_coo().coalesce()
        return torch.cat([entries.indices().reshape(-1).double(), entries.values().reshape(-1).double()])
    return tensor.resolve_conj().resolve_neg()


def _first_difference(leaves: Leaves, ranks: World) -> str | None:
    """Where this rank's batch differs from the first rank's by more than rounding, as unlike devices may cause."""
    own = {path: _on_host(leaf) if isinstance(leaf, Tensor) else leaf for path, leaf in leaves.items()}
    first = ranks.broadcast_object(own if ranks.is_main else None)
    differing = (
        path for path in first | own if path not in own or path not in first or _differ(own[path], first[path])
    )
    return next(differing, None)


def _differ(one: Any, other: Any) -> bool:
    if type(one) is not type(other) or not isinstance(one, (Tensor, np.ndarray)):
        return repr(one) != repr(other)
    if (one.shape, one.dtype) != (other.shape, other.dtype):
        return True
    if isinstance(one, np.ndarray) and one.dtype.kind != "f":
        return one.tobytes() != other.tobytes()
    one, other = (torch.tensor(each.copy()) if isinstance(each, np.ndarray) else each for each in (one, other))
    if not one.is_floating_point() or not one.numel():
        return not one.equal(other)
    # In half precision so many units would be a real difference.
    share = ROUNDING * min(torch.finfo(one.dtype).eps, torch.finfo(torch.float32).eps)
    one, other = one.double(), other.double()
    typical = float(one.nan_to_num(0, 0, 0).abs().median())
    return not torch.allclose(one, other, rtol=share, atol=share * typical, equal_nan=True)
