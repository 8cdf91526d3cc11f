"""`World`: the ranks of a job, and their collectives."""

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
from abreast.comm.dispatch import disable_compile, fast_sum, has_fast_sum, raise_on_all_ranks, run_collective
from abreast.comm.sums import OverlappedSums, make_sums
from abreast.comm.transport import Transport
from abreast.errors import AbreastWarning, CollectiveError

T = TypeVar("T")


class World:
    """This rank's view of a job, or of a group in it.

    `abreast.world()` returns the current one. All ranks make the same calls in the same order. A collective does not
    modify its input, and returns its result on the input's device.

    Args:
        transport: Moves the data, and gives `rank` and `size`.
        device: This rank's device.
        local_rank: This rank's index on its node. By default, `rank`.
        local_size: The number of ranks on this node. By default, `size`.
        node_rank: This node's index.
        timeout: Seconds after which a collective raises CollectiveError.

    Attributes:
        rank: This rank's index, from 0.
        size: The number of ranks.
        is_main: Whether this is rank 0.
        device: This rank's `torch.device`.
        local_rank: This rank's index on its node.
        local_size: The number of ranks on this node.
        node_rank: This node's index.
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
        _channel: Channel | None = None,  # a group's, which shares its parent's state
    ) -> None:
        self.rank, self.size, self.is_main = transport.rank, transport.size, transport.rank == 0
        self.local_rank = self.rank if local_rank is None else local_rank
        self.local_size = self.size if local_size is None else local_size
        self.node_rank, self.device = node_rank, torch.device(device)
        self.channel = _channel or Channel(
            transport, Member(self.rank, timeout, self.local_rank == 0), "world", range(self.size)
        )
        self.transport, self.member = transport, self.channel.member
        self.sums = make_sums(self.channel)
        self.single_node = self.local_size == self.size
        self._node: World | None = None
        self._groups: dict[str, World] = {}

    def all_reduce(self, tensor: Any, op: str = "sum", *, async_op: bool = False) -> Any:
        """Reduces element-wise over the ranks. Differentiable.

        Args:
            tensor: A tensor, a number, or a nested container of them.
            op: "sum", "mean", "min", "max" or "product".
            async_op: Return a handle whose `wait()` gives the result.

        Returns:
            The reduced values, in the structure of `tensor`.
        """
        if (
            op == "sum"
            and not async_op
            and self.member.tape is None
            and not self.transport.nccl
            and has_fast_sum(tensor)
        ):
            return fast_sum(self.channel, tensor)
        return run_collective(
            self.channel, self.device, "all_reduce", collectives.AllReduce, tensor, (("op", op),), async_op
        )

    def all_gather(
        self, tensor: Any, dim: int = 0, stack: bool = False, *, out: Any = None, async_op: bool = False
    ) -> Any:
        """Gathers the ranks' tensors in rank order. Differentiable.

        Args:
            tensor: A tensor, a number, or a nested container of them.
            dim: The dimension to concatenate along. Lengths along it may differ or be 0; a scalar is one row.
            stack: Stack in a new dimension `dim` instead. Shapes must then be equal.
            out: Receives the result. It must have the result's structure, shapes and dtypes.
            async_op: Return a handle whose `wait()` gives the result.

        Returns:
            The gathered values, in the structure of `tensor`, or `out`.
        """
        options = (("dim", dim), ("stack", bool(stack)))
        return run_collective(
            self.channel, self.device, "all_gather", collectives.AllGather, tensor, options, async_op, out
        )

    def reduce_scatter(self, tensor: Any, op: str = "sum", dim: int = 0, *, async_op: bool = False) -> Any:
        """Reduces over the ranks, and gives each rank one shard of the result. Differentiable.

        Args:
            tensor: A tensor, a number, or a nested container of them.
            op: As in `all_reduce`.
            dim: The dimension to split, as `torch.tensor_split` does.
            async_op: Return a handle whose `wait()` gives the result.

        Returns:
            This rank's shard, in the structure of `tensor`.
        """
        options = (("op", op), ("dim", dim))
        return run_collective(
            self.channel, self.device, "reduce_scatter", collectives.ReduceScatter, tensor, options, async_op
        )

    def all_to_all(self, tensor: Any, dim: int = 0, *, async_op: bool = False) -> Any:
        """Splits each rank's tensor into `size` parts, and sends part r to rank r. Differentiable.

        Args:
            tensor: A tensor, a number, or a nested container of them.
            dim: The dimension to split, as `torch.tensor_split` does. Lengths along it may differ.
            async_op: Return a handle whose `wait()` gives the result.

        Returns:
            The received parts, concatenated along `dim` in rank order.
        """
        return run_collective(
            self.channel, self.device, "all_to_all", collectives.AllToAll, tensor, (("dim", dim),), async_op
        )

    def broadcast(self, tensor: Any, src: int = 0, *, async_op: bool = False) -> Any:
        """Copies one rank's tensor to all ranks.

        Args:
            tensor: A tensor, a number, or a nested container of them. Shapes and dtypes are equal on all ranks.
            src: The rank that sends.
            async_op: Return a handle whose `wait()` gives the result.

        Returns:
            Rank `src`'s values, detached.
        """
        options = (("src", self._checked_src("broadcast", src)),)
        return run_collective(self.channel, self.device, "broadcast", collectives.Broadcast, tensor, options, async_op)

    @disable_compile
    def barrier(self, *, async_op: bool = False) -> Any:
        """Blocks until all ranks have called it. It does not wait for work queued on an accelerator.

        Args:
            async_op: Do not block.

        Returns:
            None, or with `async_op` a handle whose `wait()` blocks.
        """
        return self._call(("barrier", (), ()), self.transport.meet, lambda _: None, async_op)

    @disable_compile
    def all_gather_object(self, value: Any, *, async_op: bool = False) -> Any:
        """Gathers a Python object from every rank.

        Args:
            value: Any picklable object.
            async_op: Return a handle whose `wait()` gives the result.

        Returns:
            A list with a copy of each rank's value, in rank order. Tensors in it are on the CPU.
        """
        tape = self.member.tape
        data = objects.dump(value, self.rank) if tape is None or tape.present else b""
        return self._call(
            ("all_gather_object", (), ()),
            lambda digest: objects.gather_bytes(self.transport, digest, data),
            lambda parts: [objects.load(part) for part in parts if len(part)],
            async_op,
        )

    @disable_compile
    def broadcast_object(self, value: Any = None, src: int = 0, *, async_op: bool = False) -> Any:
        """Copies one rank's Python object to all ranks.

        Args:
            value: Any picklable object. Only rank `src`'s is used.
            src: The rank that sends.
            async_op: Return a handle whose `wait()` gives the result.

        Returns:
            On rank `src` the value itself, and elsewhere a copy with its tensors on the CPU.
        """
        return self._broadcast_object("broadcast_object", value, self._checked_src("broadcast_object", src), async_op)

    @disable_compile
    def split(self, groups: Iterable[Iterable[int]]) -> World:
        """Splits the ranks into groups. All ranks call it with the same groups.

        Args:
            groups: Lists that contain each rank exactly once, such as `[[0, 2], [1, 3]]`.

        Returns:
            This rank's group, in which ranks keep their order. The same groups give the same object again.
        """
        try:
            parts = sorted(sorted(rank.__index__() for rank in group) for group in groups)
        except (TypeError, AttributeError):
            parts = [[]]
        if not all(parts) or sorted(rank for part in parts for rank in part) != list(range(self.size)):
            problem = ValueError(
                f"split needs groups that hold each rank from 0 to {self.size - 1} exactly once, "
                f"such as [[0, 2], [1, 3]], not {groups!r}."
            )
            raise_on_all_ranks(self.channel, ("split", (), ()), problem)
        key = str(parts)

        def make(digest: int) -> World:
            self.transport.meet(digest)
            if key not in self._groups:  # cached, so that a split in every step opens no new connections
                self._groups[key] = self._new_group(parts)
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
        """Runs a block on the main rank first (to download something, say), and then on the others.

        Returns:
            A context manager. If the block raises on the main rank, the others raise CollectiveError.
        """
        if self.is_main:
            with self._broadcasting_errors("main_first"):
                yield
        self._result_of_main("main_first", None)
        if not self.is_main:
            yield

    def on_main(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Calls a function on the main rank only, while the others wait.

        Args:
            function: Its result must be picklable. If it raises, the other ranks raise CollectiveError.
            *args, **kwargs: Passed to `function`.

        Returns:
            The function's result, on every rank.
        """
        result: Any = None
        if self.is_main:
            with self._broadcasting_errors("on_main"):
                result = function(*args, **kwargs)
        return self._result_of_main("on_main", result)

    def print(self, *values: object, **options: Any) -> None:
        """Prints on the main rank only.

        Args:
            *values, **options: As in the built-in `print`.
        """
        if self.is_main:
            print(*values, **options)

    def warn(self, text: str) -> None:
        """Emits an AbreastWarning on the main rank only.

        Args:
            text: The message. Each text is emitted once per job.
        """
        if self.is_main and text not in self.member.warned:
            self.member.warned.add(text)
            warnings.warn(text, AbreastWarning, stacklevel=2)

    def self_test(self) -> int:
        """Checks every collective, dtype and gradient against known results. All ranks call it.

        Returns:
            The number of checks.

        Raises:
            CollectiveError: On all ranks, if a check fails.
        """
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
        """Runs `work(digest)` as a collective, and returns `then` of its result."""
        if self.member.tape:
            self.member.tape.used = True
        digest = digest_of(signature)
        if not async_op:
            return then(self.channel.call(signature, work, digest))
        wait = self.channel.start(signature, self.device, lambda: work(digest))
        return Handle(lambda: then(wait()))

    def _broadcast_object(self, name: str, value: Any, src: int, async_op: bool = False) -> Any:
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
    def _broadcasting_errors(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self.member.failure:
                self._broadcast_object(name, (repr(error), None), 0)
            raise

    def _result_of_main(self, name: str, result: T) -> T:
        """Returns the main rank's `result`, or raises if the main rank broadcast an error instead."""
        failure, result = self._broadcast_object(name, (None, result), 0)
        if failure:
            raise CollectiveError(f"rank {self.channel.ranks[0]} failed in {name}: {failure}")
        return result

    def _checked_src(self, name: str, src: int) -> int:
        if isinstance(src, bool) or not hasattr(src, "__index__") or not 0 <= src < self.size:
            problem = ValueError(f"src={src!r} is not a rank of this world. Choose one from 0 to {self.size - 1}.")
            raise_on_all_ranks(self.channel, (name, (), ()), problem)
        return int(src)

    def _new_group(self, parts: list[list[int]]) -> World:
        channel, mine = self.channel, next(part for part in parts if self.rank in part)
        transport = self.transport.split(parts)
        name = f"{channel.name}/{len(self._groups)}.{mine[0]}"
        group = World(
            transport,
            device=self.device,
            local_rank=self.local_rank,
            local_size=self.local_size,
            node_rank=self.node_rank,
            _channel=Channel(transport, self.member, name, [channel.ranks[rank] for rank in mine]),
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


def sum_in_order(world: World, flats: Sequence[Tensor], label: str) -> None:
    """`sum_in_place` that adds the ranks' values one after the other, from rank 0's on, whatever the transport."""
    world.sums.sum_in_order(flats, label)
