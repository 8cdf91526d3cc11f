"""What `World` needs from a way of moving bytes. Only `all_gather` and `split` must be written."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from abreast.comm.nccl import Nccl

COMBINE: dict[str, Callable[..., Tensor]] = {
    "sum": torch.add,
    "min": torch.minimum,
    "max": torch.maximum,
    "product": torch.mul,
}
TICK = 0.1


class Mismatch(Exception):
    """The ranks' digests differ. Every rank raises it at the same point, so the transport stays usable."""


class Lost(Exception):
    """A peer has died or cannot be reached."""


class Transport:
    """Collectives on flat tensors among `size` ranks.

    A `flat` is contiguous, one-dimensional, not empty and outside autograd. It has one length and dtype on all ranks,
    may be of any dtype and on any device, and is left alone. A result is a new tensor on any device, with the same
    bits on all ranks. `World` does the rest: shapes, unequal lengths, containers, gradients, checks and `async_op`.
    """

    name = "custom"
    background = True
    """Whether another thread may make the calls, one at a time. If not, `async_op` calls run at once."""
    nccl: Nccl | None = None
    """Internal: the group that carries CUDA tensors, apart from all others."""

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self.tick: Callable[[], None] = lambda: None
        """Call this every TICK seconds while blocked. It raises once the wait is hopeless."""

    def all_gather(self, flat: Tensor) -> Tensor:
        """Every rank's `flat`, as the rows of a matrix."""
        raise NotImplementedError

    def split(self, groups: list[list[int]]) -> Transport:
        """The transport of this rank's group. All ranks call it with the same sorted groups, which hold each once."""
        raise NotImplementedError

    def all_reduce(self, flat: Tensor, op: str) -> Tensor:
        """`op` is a key of COMBINE. A subclass hands the dtypes and ops that it lacks to this one."""
        return fold(self.all_gather(flat).unbind(), op)

    def broadcast(self, flat: Tensor, src: int) -> Tensor:
        return self.all_gather(flat)[src].clone()

    def all_to_all(self, flat: Tensor) -> Tensor:
        """`flat` is `size` equal parts, one for each rank. Returns the parts for this rank, as rows."""
        return self.all_gather(flat).view(self.size, self.size, -1)[:, self.rank].clone()

    def meet(self, digest: int, number: int = 0) -> list[int]:
        """Every rank's `number`, once all have come with the same `digest` of their call. Both fit in an int64."""
        digests, numbers = self.all_gather(torch.tensor([digest, number], device="cpu")).T.tolist()
        if len(set(digests)) > 1:
            raise Mismatch
        return numbers

    def expect(self, digest: int) -> None:
        """Like `meet`, but the check may ride with the collective that follows."""
        self.meet(digest)

    def sum_in_place(self, flats: Sequence[Tensor], digest: int) -> None:
        """The gradient exchange. A lazy device overrides it to leave out the check, which reads a value."""
        self.expect(digest)
        for flat in flats:
            flat.copy_(self.all_reduce(flat, "sum"))

    def summable(self, numel: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        """Zeros that `sum_in_place` is fastest on. All ranks call it together."""
        return torch.zeros(numel, dtype=dtype, device=device)

    def set_timeout(self, seconds: float) -> None:
        """For a back end that blocks where it cannot call `tick`."""

    def close(self) -> None:
        """Frees what this rank holds, without waiting for the others."""


class Alone(Transport):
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
    """Combines the rows in order, so that whoever does it gets the same bits. `out` may be one of the first two."""
    if len(rows) == 1:
        return rows[0].clone() if out is None else out.copy_(rows[0])
    combine = COMBINE[op]
    out = combine(rows[0], rows[1]) if out is None else combine(rows[0], rows[1], out=out)
    for row in rows[2:]:
        combine(out, row, out=out)
    return out


def as_bytes(flat: Tensor) -> Tensor:
    """For moving a dtype that a back end does not know; `.view(flat.dtype)` undoes it."""
    return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8)  # one element may have any stride
