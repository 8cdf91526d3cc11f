"""The transport over torch.distributed: gloo for the host, NCCL for CUDA tensors. It makes its own process groups."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from abreast.comm.spare import Spare
from abreast.comm.transport import TICK, Alone, Lost, Transport, as_bytes, fold

_NATIVE = {
    torch.float16,
    torch.bfloat16,
    torch.float32,
    torch.float64,
    torch.uint8,
    torch.int8,
    torch.int32,
    torch.int64,
}
_TICK = timedelta(seconds=TICK)
_NEVER = timedelta(days=20)  # `tick` keeps the time, and can say who is missing
GATHER_BELOW = 1 << 18
"""Up to this many gathered bytes, gloo is faster at gathering and adding locally than at its own ring."""


class Distributed(Transport):
    def __init__(self, store: Any, rank: int, size: int, device: torch.device, timeout: float, loopback: bool) -> None:
        super().__init__(rank, size)
        self._dist: Any = torch.distributed
        self._store, self._device, self._timeout, self._loopback = store, device, timeout, loopback
        self._splits, self._spare = 0, Spare()
        self._unfinished: set[Any] = set()
        self._queued: Any = None
        try:
            self._gloo = self._open_gloo()
        except RuntimeError as error:
            raise Lost(_gist(error)) from error
        self._nccl = self._open_nccl() if device.type == "cuda" else None
        self.name = "gloo" if self._nccl is None else "nccl"

    def all_gather(self, flat: Tensor) -> Tensor:
        group, data = self._route(as_bytes(flat))
        work, rows = self._start_gather(group, data)
        self._wait(group, work)
        return rows.view(flat.dtype).view(self.size, -1)

    def all_reduce(self, flat: Tensor, op: str) -> Tensor:
        group, data = self._route(flat)
        # The back ends' min and max lose a NaN or keep it, depending on the rank that has it.
        if self._gathers(group, data) or (op in ("min", "max") and flat.is_floating_point()):
            return super().all_reduce(data, op)
        result = self._empty(data).copy_(data) if data is flat else data
        self._wait(group, self._start_reduce(group, result, op))
        return result

    def broadcast(self, flat: Tensor, src: int) -> Tensor:
        group, data = self._route(flat)
        result = self._empty(data).copy_(data) if self.rank == src else self._empty(data)
        self._wait(group, group.broadcast([as_bytes(result)], self._options("Broadcast", rootRank=src)))
        return result

    def all_to_all(self, flat: Tensor) -> Tensor:
        group, data = self._route(as_bytes(flat))
        rows = self._empty(data)
        self._wait(group, group.alltoall_base(rows, data, [], [], self._options("AllToAll")))
        return rows.view(flat.dtype).view(self.size, -1)

    def start_sum(self, flats: Sequence[Tensor]) -> tuple[Callable[[], None], Callable[[], bool] | None]:
        """Returns a function that finishes the sums, and with NCCL one that says whether the device has."""
        works, small, staged = [], [], []
        for flat in flats:
            group, data = self._route(flat)
            if self._gathers(group, data):
                small.append(flat)
                continue
            works.append((group, self._start_reduce(group, data, "sum")))
            if data is not flat:
                staged.append((flat, data))
        if small:
            small.sort(key=Tensor.element_size, reverse=True)  # keeps each one aligned
            parts = [as_bytes(flat).cpu() for flat in small]
            spare = parts[0].new_zeros(-sum(map(len, parts)) % 16)
            work, rows = self._start_gather(self._gloo, torch.cat([*parts, spare]))
            works.append((self._gloo, work))
        self._unfinished.update(work for group, work in works if group is self._gloo)

        def finish() -> None:
            for group, work in works:
                self._wait(group, work)
            for flat, data in staged:
                flat.copy_(data)
            if small:
                columns = rows.view(self.size, -1).split([*map(len, parts), len(spare)], dim=1)
                for flat, column in zip(small, columns, strict=False):
                    flat.copy_(fold(column.view(flat.dtype).unbind(), "sum"))

        on_device = [work for group, work in works if group is not self._gloo]
        return finish, on_device[-1].is_completed if on_device else None

    def split(self, groups: list[list[int]]) -> Transport:
        self._splits += 1
        mine = next(group for group in groups if self.rank in group)
        if len(mine) == 1:
            return Alone()
        store = self._dist.PrefixStore(f"{self._splits}.{mine[0]}", self._store)
        return Distributed(store, mine.index(self.rank), len(mine), self._device, self._timeout, self._loopback)

    def set_timeout(self, seconds: float) -> None:
        self._timeout = seconds
        if self._nccl is not None:
            # torch 2.16's NCCL back end has only the second name.
            setter = getattr(self._nccl, "_set_default_timeout", None) or self._nccl.set_timeout
            setter(timedelta(seconds=min(seconds, _NEVER.total_seconds())))

    def close(self) -> None:
        self._strand()
        nccl, self._gloo, self._nccl = self._nccl, None, None
        if nccl is not None:
            deadline = time.monotonic() + 2.0  # peers may still need the last kernel, but it may also never end
            while self._queued and not self._queued.is_completed() and time.monotonic() < deadline:
                time.sleep(0.01)
            nccl.abort()

    def __del__(self) -> None:
        self._strand()

    def _strand(self) -> None:
        """A gloo group's destructor waits for its calls, so one with a call that will never end is never freed."""
        if any(not work.is_completed() for work in self._unfinished):
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._gloo))
        self._unfinished.clear()

    def _open_gloo(self) -> Any:
        gloo, store = self._dist.ProcessGroupGloo, self._dist.PrefixStore("gloo", self._store)
        timeout = timedelta(seconds=min(max(self._timeout, 30), _NEVER.total_seconds()))
        if not self._loopback:
            return gloo(store, self.rank, self.size, timeout)  # follows GLOO_SOCKET_IFNAME
        options = gloo._Options()
        options._devices, options._timeout = [gloo.create_device(hostname="127.0.0.1")], timeout
        return gloo(store, self.rank, self.size, options)

    def _open_nccl(self) -> Any:
        if not self._dist.is_nccl_available():
            return None
        self._store.set(f"card{self.rank}", str(torch.cuda.get_device_properties(self._device).uuid))
        if len(set(self._store.multi_get([f"card{rank}" for rank in range(self.size)]))) < self.size:
            return None  # NCCL refuses two ranks on one card
        nccl = self._dist.ProcessGroupNCCL
        return nccl(self._dist.PrefixStore("nccl", self._store), self.rank, self.size, nccl.Options())

    def _route(self, flat: Tensor) -> tuple[Any, Tensor]:
        if self._nccl is not None and flat.is_cuda:
            return self._nccl, flat.to(self._device)
        return self._gloo, flat.cpu()

    def _empty(self, like: Tensor, times: int = 1) -> Tensor:
        numel = times * like.numel()
        return self._spare.empty(numel, like.dtype) if like.is_cpu else like.new_empty(numel)

    def _gathers(self, group: Any, data: Tensor) -> bool:
        return data.dtype not in _NATIVE or (group is self._gloo and data.nbytes * self.size <= GATHER_BELOW)

    def _options(self, kind: str, **values: Any) -> Any:
        options = getattr(torch._C._distributed_c10d, f"{kind}Options")()
        options.timeout = _NEVER
        for name, value in values.items():
            setattr(options, name, value)
        return options

    def _start_gather(self, group: Any, data: Tensor) -> tuple[Any, Tensor]:
        rows = self._empty(data, self.size)
        if group is self._gloo and rows.nbytes <= GATHER_BELOW:  # one step, where gloo's own gather goes round a ring
            sent = data.expand(self.size, -1).contiguous().view(-1)
            return group.alltoall_base(rows, sent, [], [], self._options("AllToAll")), rows
        return group._allgather_base(rows, data, self._options("Allgather")), rows

    def _start_reduce(self, group: Any, data: Tensor, op: str) -> Any:
        return group.allreduce([data], self._options("Allreduce", reduceOp=getattr(self._dist.ReduceOp, op.upper())))

    def _wait(self, group: Any, work: Any) -> None:
        if group is not self._gloo:  # this makes the current stream wait, and not the host
            work.wait()
            self._queued = work
            return
        self._unfinished.add(work)
        try:
            while not _done_within_a_tick(work):
                self.tick()
            work.wait()
        except RuntimeError as error:
            if not work.is_completed():
                raise
            raise Lost(_gist(error)) from error
        self._unfinished.discard(work)


def _done_within_a_tick(work: Any) -> bool:
    try:
        return work.wait(_TICK)
    except RuntimeError:
        return work.is_completed()


def _gist(error: Exception) -> str:
    return str(error).partition("\n")[0].split("] ", 1)[-1].partition(". ")[0]
