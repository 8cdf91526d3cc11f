"""The transport over torch.distributed: gloo for CPU tensors, NCCL for CUDA tensors.

It constructs its process groups directly. `new_group` needs the default group, which belongs to the user.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from abreast import _torch
from abreast.comm.buffer_cache import BufferCache
from abreast.comm.nccl import MAX_TIMEOUT, NcclGroup
from abreast.comm.transport import TICK, Alone, Lost, Transport, as_bytes, fold

Group = Any
"""A ProcessGroupGloo or a ProcessGroupNCCL. Not every build of torch has both, and its stubs lack their methods."""

_REDUCIBLE_DTYPES = {
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.uint8, torch.int8, torch.int32, torch.int64),
}
GATHER_BELOW = 1 << 18
"""Up to this many gathered bytes, gathering and reducing locally is faster than gloo's ring all-reduce."""


class DistributedTransport(Transport):
    """Collectives are started with no effective timeout: `tick` enforces ours, and can say which rank is missing."""

    def __init__(
        self, store: dist.Store, rank: int, size: int, device: torch.device, timeout: float, loopback: bool
    ) -> None:
        super().__init__(rank, size)
        self._store, self._device, self._timeout, self._loopback = store, device, timeout, loopback
        self._splits, self._buffers = 0, BufferCache()
        self._pending: set[dist.Work] = set()
        try:
            self._gloo = self._open_gloo()
        except RuntimeError as error:
            raise Lost(_first_sentence(error)) from error
        self.nccl = self._open_nccl() if device.type == "cuda" else None
        self.name = "gloo" if self.nccl is None else "nccl"

    def all_gather(self, flat: Tensor) -> Tensor:
        group, data = self._route(as_bytes(flat))
        work, rows = self._start_gather(group, data)
        self._wait(group, work)
        return rows.view(flat.dtype).view(self.size, -1)

    def all_reduce(self, flat: Tensor, op: str) -> Tensor:
        group, data = self._route(flat)
        # Whether the backends' min and max propagate a NaN depends on which rank has it.
        if self._reduces_locally(group, data) or (op in ("min", "max") and flat.is_floating_point()):
            return super().all_reduce(data, op)
        result = self._empty(data).copy_(data) if data is flat else data
        self._wait(group, group.allreduce(result, getattr(dist.ReduceOp, op.upper()), MAX_TIMEOUT))
        return result

    def broadcast(self, flat: Tensor, src: int) -> Tensor:
        group, data = self._route(flat)
        result = self._empty(data).copy_(data) if self.rank == src else self._empty(data)
        self._wait(group, group.broadcast(as_bytes(result), src, MAX_TIMEOUT))
        return result

    def all_to_all(self, flat: Tensor) -> Tensor:
        group, data = self._route(as_bytes(flat))
        rows = self._empty(data)
        self._wait(group, group.alltoall_base(rows, data, [], [], MAX_TIMEOUT))
        return rows.view(flat.dtype).view(self.size, -1)

    def start_sum(self, flats: Sequence[Tensor]) -> Callable[[], None]:
        """Starts in-place sums, and returns a function that waits for them. Small tensors share one all-gather."""
        works, small, staged = [], [], []
        for flat in flats:
            group, data = self._route(flat)
            if self._reduces_locally(group, data):
                small.append(flat)
                continue
            works.append((group, group.allreduce(data, dist.ReduceOp.SUM, MAX_TIMEOUT)))
            if data is not flat:
                staged.append((flat, data))
        if small:
            small.sort(key=Tensor.element_size, reverse=True)  # keeps each one aligned
            parts = [as_bytes(flat).cpu() for flat in small]
            padding = parts[0].new_zeros(-sum(map(len, parts)) % 16)
            work, rows = self._start_gather(self._gloo, torch.cat([*parts, padding]))
            works.append((self._gloo, work))
        self._pending.update(work for group, work in works if group is self._gloo)

        def finish() -> None:
            for group, work in works:
                self._wait(group, work)
            for flat, data in staged:
                flat.copy_(data)
            if small:
                columns = rows.view(self.size, -1).split([*map(len, parts), len(padding)], dim=1)
                for flat, column in zip(small, columns, strict=False):
                    flat.copy_(fold(column.view(flat.dtype).unbind(), "sum"))

        return finish

    def split(self, groups: list[list[int]]) -> Transport:
        self._splits += 1
        mine = next(group for group in groups if self.rank in group)
        if len(mine) == 1:
            return Alone()
        store = dist.PrefixStore(f"{self._splits}.{mine[0]}", self._store)
        return DistributedTransport(
            store, mine.index(self.rank), len(mine), self._device, self._timeout, self._loopback
        )

    def set_timeout(self, seconds: float) -> None:
        self._timeout = seconds
        if self.nccl is not None:
            self.nccl.set_timeout(seconds)

    def close(self) -> None:
        self._leak_if_pending()
        self._gloo = None
        if self.nccl is not None:
            self.nccl.close()

    def __del__(self) -> None:
        self._leak_if_pending()

    def _leak_if_pending(self) -> None:
        """gloo cannot abort a collective, and a group's destructor waits for it, which would hang the process's exit.

        A reference from Python would not do: the interpreter drops those at shutdown.
        """
        if any(not work.is_completed() for work in self._pending):
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._gloo))
        self._pending.clear()

    def _open_gloo(self) -> Group:
        gloo: Group = dist.ProcessGroupGloo
        store = dist.PrefixStore("gloo", self._store)
        timeout = timedelta(seconds=min(max(self._timeout, 30), MAX_TIMEOUT.total_seconds()))
        if not self._loopback:
            return gloo(store, self.rank, self.size, timeout)  # follows GLOO_SOCKET_IFNAME
        return gloo(store, self.rank, self.size, _torch.gloo_options("127.0.0.1", timeout))

    def _open_nccl(self) -> NcclGroup | None:
        if not dist.is_nccl_available():
            return None
        self._store.set(f"gpu{self.rank}", str(torch.cuda.get_device_properties(self._device).uuid))
        if len(set(self._store.multi_get([f"gpu{rank}" for rank in range(self.size)]))) < self.size:
            return None  # NCCL refuses two ranks on one GPU
        nccl = NcclGroup(dist.PrefixStore("nccl", self._store), self.rank, self.size, self._device)
        nccl.set_timeout(self._timeout)
        return nccl

    def _route(self, flat: Tensor) -> tuple[Group, Tensor]:
        """The group that carries `flat`, and `flat` on that group's device."""
        if self.nccl is not None and flat.is_cuda:
            return self.nccl.group, flat.to(self._device)
        return self._gloo, flat.cpu()

    def _empty(self, like: Tensor, times: int = 1) -> Tensor:
        numel = times * like.numel()
        return self._buffers.empty(numel, like.dtype) if like.is_cpu else like.new_empty(numel)

    def _reduces_locally(self, group: Group, data: Tensor) -> bool:
        return data.dtype not in _REDUCIBLE_DTYPES or (group is self._gloo and data.nbytes * self.size <= GATHER_BELOW)

    def _start_gather(self, group: Group, data: Tensor) -> tuple[dist.Work, Tensor]:
        rows = self._empty(data, self.size)
        if group is self._gloo and rows.nbytes <= GATHER_BELOW:  # one hop, where gloo's all-gather goes round a ring
            sent = data.expand(self.size, -1).contiguous().view(-1)
            return group.alltoall_base(rows, sent, [], [], MAX_TIMEOUT), rows
        return group.allgather(list(rows.chunk(self.size)), data, MAX_TIMEOUT), rows

    def _wait(self, group: Group, work: dist.Work) -> None:
        if self.nccl is not None and group is self.nccl.group:
            self.nccl.last_work = work
            work.wait()  # blocks the current stream, not the host
            return
        self._pending.add(work)
        try:
            while not _wait_one_tick(work):
                self.tick()
            work.wait()
        except RuntimeError as error:
            if not work.is_completed():
                raise
            raise Lost(_first_sentence(error)) from error
        self._pending.discard(work)


def _wait_one_tick(work: dist.Work) -> bool:
    try:
        return work.wait(timedelta(seconds=TICK))
    except RuntimeError:
        return work.is_completed()


def _first_sentence(error: Exception) -> str:
    """gloo's message without its source location and advice."""
    return str(error).partition("\n")[0].split("] ", 1)[-1].partition(". ")[0]
