"""The interface between `World` and a communication backend."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from abreast.comm.nccl import NcclGroup

COMBINE: dict[str, Callable[..., Tensor]] = {
    "sum": torch.add,
    "min": torch.minimum,
    "max": torch.maximum,
    "product": torch.mul,
}
TICK = 0.1
"""Seconds between a blocked transport's calls to `Transport.tick`."""


class Mismatch(Exception):
    """The ranks' digests differ. Every rank raises it at the same point, so the transport stays usable."""


class Lost(Exception):
    """A peer has died or cannot be reached."""


class Transport:
    """Collectives on flat tensors. A subclass implements `all_gather` and `split`, and may override the rest for speed.

    A `flat` is contiguous, 1-D, not empty and detached. It has the same length and dtype on all ranks, may have any
    dtype and device, and must not be modified. A result is a new tensor on any device, bitwise equal on all ranks.
    `World` handles shapes, unequal lengths, containers, gradients, argument checks and `async_op`.

    Args:
        rank: This rank's index, from 0 to `size - 1`.
        size: The number of ranks.
    """

    name = "custom"
    background = True
    """Whether another thread may make the calls, one at a time. If not, `async_op` calls block."""
    sums_in_order = False
    """Internal: whether `sum_in_place` adds rank 0's values and rank 1's, then rank 2's, and so on."""
    nccl: NcclGroup | None = None
    """Internal: the NCCL group, if CUDA tensors travel separately from CPU tensors."""

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self.tick: Callable[[], None] = lambda: None
        """Call this every TICK seconds while blocked. It raises on a timeout or when a rank has failed."""

    def all_gather(self, flat: Tensor) -> Tensor:
        """Gathers a tensor from every rank.

        Args:
            flat: This rank's tensor.

        Returns:
            A tensor of shape `(size, len(flat))` whose row r is rank r's `flat`.
        """
        raise NotImplementedError

    def split(self, groups: list[list[int]]) -> Transport:
        """Splits the ranks into groups. All ranks call it together.

        Args:
            groups: Sorted lists that contain each rank once. They are the same on all ranks.

        Returns:
            The transport of this rank's group.
        """
        raise NotImplementedError

    def all_reduce(self, flat: Tensor, op: str) -> Tensor:
        """Reduces with `op`, a key of COMBINE. An override calls this method for the dtypes and ops that it lacks."""
        return fold(self.all_gather(flat).unbind(), op)

    def broadcast(self, flat: Tensor, src: int) -> Tensor:
        """Returns a copy of rank `src`'s `flat`."""
        return self.all_gather(flat)[src].clone()

    def all_to_all(self, flat: Tensor) -> Tensor:
        """`flat` is `size` equal parts, one for each rank. Returns the parts for this rank, as rows."""
        return self.all_gather(flat).view(self.size, self.size, -1)[:, self.rank].clone()

    def meet(self, digest: int, number: int = 0) -> list[int]:
        """A barrier that returns every rank's `number`, or raises Mismatch if their digests differ. Both are int64."""
        digests, numbers = self.all_gather(torch.tensor([digest, number], device="cpu")).T.tolist()
        if len(set(digests)) > 1:
            raise Mismatch
        return numbers

    def expect(self, digest: int) -> None:
        """Checks the digest like `meet`. An override may defer the check to the next collective."""
        self.meet(digest)

    def sum_in_place(self, flats: Sequence[Tensor], digest: int) -> None:
        """The gradient exchange. A lazy device overrides it to avoid the host sync of the digest check."""
        self.expect(digest)
        for flat in flats:
            flat.copy_(self.all_reduce(flat, "sum"))

    def summable(self, numel: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        """Allocates zeros in the memory on which `sum_in_place` is fastest. All ranks call it together."""
        return torch.zeros(numel, dtype=dtype, device=device)

    def set_timeout(self, seconds: float) -> None:
        """Sets the timeout of a backend that cannot call `tick` while it blocks."""

    def close(self) -> None:
        """Frees this rank's resources, without waiting for the others."""


class Alone(Transport):
    """The transport of a world of size 1."""

    name = "local"
    background = False

    def __init__(self) -> None:
        super().__init__(0, 1)

    def all_gather(self, flat: Tensor) -> Tensor:
        return flat[None].clone()

    def split(self, groups: list[list[int]]) -> Transport:
        return Alone()

    def all_reduce(self, flat: Tensor, op: str) -> Tensor:
        return flat.clone()

    def meet(self, digest: int, number: int = 0) -> list[int]:
        return [number]


def fold(rows: Sequence[Tensor], op: str, out: Tensor | None = None) -> Tensor:
    """Reduces the rows in order, so that every rank gets the same bits. `out` may be one of the first two."""
    if len(rows) == 1:
        return rows[0].clone() if out is None else out.copy_(rows[0])
    combine = COMBINE[op]
    out = combine(rows[0], rows[1]) if out is None else combine(rows[0], rows[1], out=out)
    for row in rows[2:]:
        combine(out, row, out=out)
    return out


def as_bytes(flat: Tensor) -> Tensor:
    """A uint8 view, to send a dtype that a backend lacks; `.view(flat.dtype)` undoes it."""
    return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8)  # one element may have any stride
