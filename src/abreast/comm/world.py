"""The ranks of a job, and the calls that they make together."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor

from abreast.comm import collectives, conformance, objects
from abreast.comm.calls import Signature, digest_of
from abreast.comm.channel import Channel, Handle, Member
from abreast.comm.running import is_plain, plain_sum, refuse, run, uncompiled
from abreast.comm.summing import OverlappedSums, make_sums
from abreast.comm.transport import Transport
from abreast.errors import AbreastWarning, CollectiveError

T = TypeVar("T")


class World:
    """This rank's view of a job, or of a group in it.

    All ranks make the same calls in the same order. A call takes a tensor or a nested container of tensors, leaves it
    alone and returns the result; with `async_op=True` it returns a handle whose `wait()` does.
    """

    def __init__(
        self,
        transport: Transport,
        *,
        device: torch.device | str = "cpu",
        local_rank: int | None = None,
        local_size: int | None = None,
        node_rank: int = 0,
        timeout: float = 1800.0,
        channel: Channel | None = None,
    ) -> None:
        self.rank, self.size, self.is_main = transport.rank, transport.size, transport.rank == 0
        self.local_rank = self.rank if local_rank is None else local_rank
        self.local_size = self.size if local_size is None else local_size
        self.node_rank, self.device = node_rank, torch.device(device)
        self.channel = channel or Channel(transport, Member(self.rank, timeout), "world", range(self.size))
        self.transport, self.member = transport, self.channel.member
        self._channel, self._member, self._transport = self.channel, self.member, self.transport  # aliases
        self.sums = make_sums(self.channel)
        self.single_node = self.local_size == self.size
        self._node: World | None = None
        self._groups: dict[str, World] = {}

    def all_reduce(self, tensor: Any, op: str = "sum", *, async_op: bool = False) -> Any:
        """The "sum", "mean", "min", "max" or "product" over the ranks, element by element. Differentiable."""
        if op == "sum" and not async_op and self.member.tape is None and not self.transport.nccl and is_plain(tensor):
            return plain_sum(self.channel, tensor)
        return run(self.channel, self.device, "all_reduce", collectives.AllReduce, tensor, (("op", op),), async_op)

    def all_gather(
        self, tensor: Any, dim: int = 0, stack: bool = False, *, out: Any = None, async_op: bool = False
    ) -> Any:
        """The ranks' tensors in rank order, joined along `dim` or stacked in a new one. Differentiable.

        When joined, lengths along `dim` may differ or be 0, and a scalar counts as one row.
        """
        options = (("dim", dim), ("stack", bool(stack)))
        return run(self.channel, self.device, "all_gather", collectives.AllGather, tensor, options, async_op, out)

    def reduce_scatter(self, tensor: Any, op: str = "sum", dim: int = 0, *, async_op: bool = False) -> Any:
        """This rank's part of `all_reduce`, cut along `dim` as `torch.tensor_split` does. Differentiable."""
        options = (("op", op), ("dim", dim))
        return run(self.channel, self.device, "reduce_scatter", collectives.ReduceScatter, tensor, options, async_op)

    def all_to_all(self, tensor: Any, dim: int = 0, *, async_op: bool = False) -> Any:
        """Cuts along `dim` like `torch.tensor_split`, sends part r to rank r, and joins what came. Differentiable."""
        return run(self.channel, self.device, "all_to_all", collectives.AllToAll, tensor, (("dim", dim),), async_op)

    def broadcast(self, tensor: Any, src: int = 0, *, async_op: bool = False) -> Any:
        """Rank `src`'s value, detached. The other ranks pass tensors of the same shape and dtype."""
        options = (("src", self._source("broadcast", src)),)
        return run(self.channel, self.device, "broadcast", collectives.Broadcast, tensor, options, async_op)

    @uncompiled
    def barrier(self, *, async_op: bool = False) -> Any:
        """Returns once all ranks have called it."""
        return self._call(("barrier", (), ()), self.transport.meet, lambda _: None, async_op)

    @uncompiled
    def all_gather_object(self, value: Any, *, async_op: bool = False) -> Any:
        """A list with a copy of each rank's picklable value. Tensors in it arrive on the CPU."""
        tape = self.member.tape
        data = objects.dump(value, self.rank) if tape is None or tape.present else b""
        return self._call(
            ("all_gather_object", (), ()),
            lambda digest: objects.gather_bytes(self.transport, digest, data),
            lambda parts: [objects.load(part) for part in parts if len(part)],
            async_op,
        )

    @uncompiled
    def broadcast_object(self, value: Any = None, src: int = 0, *, async_op: bool = False) -> Any:
        """Rank `src`'s picklable value: there the value itself, elsewhere a copy with its tensors on the CPU."""
        return self._share("broadcast_object", value, self._source("broadcast_object", src), async_op)

    @uncompiled
    def split(self, groups: Iterable[Iterable[int]]) -> World:
        """This rank's group. All ranks pass the same groups, which hold each rank once. Ranks keep their order."""
        try:
            parts = sorted(sorted(rank.__index__() for rank in group) for group in groups)
        except (TypeError, AttributeError):
            parts = [[]]
        if not all(parts) or sorted(rank for part in parts for rank in part) != list(range(self.size)):
            problem = ValueError(
                f"split needs groups that hold each rank from 0 to {self.size - 1} exactly once, "
                f"such as [[0, 2], [1, 3]], not {groups!r}."
            )
            refuse(self.channel, ("split", (), ()), problem)
        key = str(parts)

        def make(digest: int) -> World:
            self.transport.meet(digest)
            if key not in self._groups:  # so that splitting in every step opens nothing new
                self._groups[key] = self._group(parts)
            return self._groups[key]

        return self._call(("split", (("groups", key),), ()), make, lambda group: group)

    @property
    def node(self) -> World:
        """The group of the ranks on this rank's node."""
        if self.single_node:
            return self
        if self._node is None:
            nodes = self._call(("node", (), ()), lambda digest: self.transport.meet(digest, self.node_rank), list)
            self._node = self.split([[rank for rank, at in enumerate(nodes) if at == node] for node in set(nodes)])
            self._node.single_node = True
        return self._node

    @contextmanager
    def main_first(self) -> Iterator[None]:
        """The main rank runs the block first (to download something, say), and then the others do."""
        if self.is_main:
            with self._telling_of_failure("main_first"):
                yield
        self._hear("main_first", None)
        if not self.is_main:
            yield

    def on_main(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Calls `function` on the main rank only. All ranks wait for it, and get its picklable result."""
        result = None
        if self.is_main:
            with self._telling_of_failure("on_main"):
                result = function(*args, **kwargs)
        return self._hear("on_main", result)

    def print(self, *values: object, **options: Any) -> None:
        """`print`, on the main rank only."""
        if self.is_main:
            print(*values, **options)

    def warn(self, text: str) -> None:
        """An AbreastWarning on the main rank only, once per job for each text."""
        if self.is_main and text not in self.member.warned:
            self.member.warned.add(text)
            warnings.warn(text, AbreastWarning, stacklevel=2)

    def self_test(self) -> int:
        """Checks every collective against known answers. Returns the number of checks, or raises CollectiveError."""
        return conformance.self_test(self)

    def __repr__(self) -> str:
        return f"World(rank={self.rank}, size={self.size}, device='{self.device}', transport={self.transport.name!r})"

    def __deepcopy__(self, memo: object) -> World:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("A World belongs to its process. Call abreast.world() in the function that needs it.")

    def _call(
        self, signature: Signature, work: Callable[[int], Any], then: Callable[[Any], Any], async_op: bool = False
    ) -> Any:
        if self.member.tape:
            self.member.tape.used = True
        digest = digest_of(signature)
        if not async_op:
            return then(self.channel.call(signature, work, digest))
        wait = self.channel.start(signature, self.device, lambda: work(digest))
        return Handle(lambda: then(wait()))

    def _share(self, name: str, value: Any, src: int, async_op: bool = False) -> Any:
        if self.size == 1:
            return Handle(lambda: value) if async_op else value
        data = objects.dump(value, self.rank) if self.rank == src else b""
        return self._call(
            (name, (("src", src),) if name == "broadcast_object" else (), ()),
            lambda digest: objects.broadcast_bytes(self.transport, digest, data, src),
            lambda sent: value if self.rank == src and objects.is_sendable(data) else objects.load(sent),
            async_op,
        )

    @contextmanager
    def _telling_of_failure(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self.member.failure:
                self._share(name, (repr(error), None), 0)
            raise

    def _hear(self, name: str, result: Any) -> Any:
        failure, result = self._share(name, (None, result), 0)
        if failure:
            raise CollectiveError(f"rank {self.channel.ranks[0]} failed in {name}: {failure}")
        return result

    def _source(self, name: str, src: int) -> int:
        if isinstance(src, bool) or not hasattr(src, "__index__") or not 0 <= src < self.size:
            problem = ValueError(f"src={src!r} is not a rank of this world. Choose one from 0 to {self.size - 1}.")
            refuse(self.channel, (name, (), ()), problem)
        return int(src)

    def _group(self, parts: list[list[int]]) -> World:
        channel, mine = self.channel, next(part for part in parts if self.rank in part)
        transport = self.transport.split(parts)
        name = f"{channel.name}/{len(self._groups)}.{mine[0]}"
        group = World(
            transport,
            device=self.device,
            local_rank=self.local_rank,
            local_size=self.local_size,
            node_rank=self.node_rank,
            channel=Channel(transport, self.member, name, [channel.ranks[rank] for rank in mine]),
        )
        group.single_node = self.single_node
        return group


def summable(world: World, numel: int, dtype: torch.dtype) -> Tensor:
    """Allocates a flat zero buffer that `sum_in_place` sums, whole or in slices, without a staging copy. Collective."""
    return world.sums.allocate(numel, dtype, world.device)


def overlaps(world: World) -> bool:
    """Whether `sum_in_place(async_op=True)` runs in the background. Otherwise it runs in `wait()`."""
    return isinstance(world.sums, OverlappedSums)


def sum_in_place(world: World, flats: Sequence[Tensor], label: str, async_op: bool = False) -> Handle[None] | None:
    """Sums flat tensors over the ranks in one exchange. The result is bitwise equal on all ranks and in every run.

    Args:
        world: The ranks to sum over.
        flats: Contiguous 1-D tensors of any dtypes. They are overwritten with the sums.
        label: Names the call in error messages.
        async_op: Return a handle. Ranks start these calls in the same order, though not necessarily at the same
            point among other collectives, and wait for them at the same point.

    Returns:
        A handle with `async_op`, else None.
    """
    return world.sums.sum(flats, label, async_op)
