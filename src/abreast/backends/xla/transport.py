"""Collectives among XLA's cores.

Tensors on a core travel over the cores' own links. All else (checks, objects, waiting) is left to a transport between
the hosts' threads, so that it reads nothing from the device, and so that a rank which never comes is a timeout: XLA
itself would wait for ever.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence

import torch
import torch_xla
import torch_xla.core.xla_model as xm
from torch import Tensor

from abreast.comm.transport import Transport

_one_compiles = threading.Lock()


def sync(device: torch.device) -> None:
    """Starts all the work that has been recorded for this core."""
    torch_xla._XLAC._xla_step_marker(str(device), [], wait=False)


class XLATransport(Transport):
    name = "xla"
    background = False

    def __init__(self, host: Transport, device: torch.device, groups: list[list[int]], cores: list[int]) -> None:
        """`cores` are XLA's numbers for the ranks, and one of the `groups`, which hold every core of the job once.

        There are no groups if the hosts' cores have no links between them. Tensors then go through the hosts too.
        """
        super().__init__(host.rank, host.size)
        self.host, self.device, self.groups, self.cores = host, device, groups, cores
        host.tick = lambda: self.tick()

    def meet(self, digest: int, number: int = 0) -> list[int]:
        return self.host.meet(digest, number)

    def all_gather(self, flat: Tensor) -> Tensor:
        even = all(len(group) == self.size for group in self.groups)
        if even and (rows := self._on_cores([flat], self._gather)):
            return rows[0].view(self.size, -1)
        if not even and (rows := self._on_cores([self._own_row(flat)], self._sum)):  # XLA only sums in uneven groups
            return rows[0].view(self.size, -1)
        return self.host.all_gather(flat.cpu())

    def all_reduce(self, flat: Tensor, op: str) -> Tensor:
        if op != "sum":
            return super().all_reduce(flat, op)
        sums = self._on_cores([flat], self._sum)
        return sums[0] if sums else self.host.all_reduce(flat.cpu(), op)

    def broadcast(self, flat: Tensor, src: int) -> Tensor:
        sums = self._on_cores([flat if self.rank == src else torch.zeros_like(flat)], self._sum)
        return sums[0] if sums else self.host.broadcast(flat.cpu(), src)

    def sum_in_place(self, flats: Sequence[Tensor], digest: int) -> None:
        sums = self._on_cores(flats, self._sum, digest) or [self.host.all_reduce(flat.cpu(), "sum") for flat in flats]
        for flat, total in zip(flats, sums, strict=True):
            flat.copy_(total)

    def split(self, groups: list[list[int]]) -> Transport:
        parts = [[self.cores[rank] for rank in group] for group in groups]
        mine = next(part for part, group in zip(parts, groups, strict=True) if self.rank in group)
        others = [group for group in self.groups if group != self.cores]
        return XLATransport(self.host.split(groups), self.device, others + parts if self.groups else [], mine)

    def set_timeout(self, seconds: float) -> None:
        self.host.set_timeout(seconds)

    def close(self) -> None:
        self.host.close()

    def _on_cores(
        self, flats: Sequence[Tensor], collective: Callable[[list[Tensor]], list[Tensor]], digest: int = 0
    ) -> list[Tensor]:
        """The collective's results, or [] if any rank's tensors are not on linked cores."""
        here = all(flat.device == self.device for flat in flats)
        if here:
            # A program that holds a collective must be the same on every core, so all other work goes before it.
            flats = [flat.clone() for flat in flats]
            sync(self.device)
        if not all(self.host.meet(digest, here)) or not self.groups:
            return []
        torch_xla._XLAC._set_all_reduce_token(str(self.device), None)
        results = collective(list(flats))
        with _one_compiles:
            torch_xla._XLAC._xla_sync_multi(results, devices=[], wait=False)
        torch_xla._XLAC._set_all_reduce_token(str(self.device), None)
        return results

    def _sum(self, flats: list[Tensor]) -> list[Tensor]:
        return [xm.all_reduce(xm.REDUCE_SUM, flat, groups=self.groups, pin_layout=False) for flat in flats]

    def _gather(self, flats: list[Tensor]) -> list[Tensor]:
        return [xm.all_gather(flat, groups=self.groups, pin_layout=False) for flat in flats]

    def _own_row(self, flat: Tensor) -> Tensor:
        return torch.cat([flat if rank == self.rank else torch.zeros_like(flat) for rank in range(self.size)])
