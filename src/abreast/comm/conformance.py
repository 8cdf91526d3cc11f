"""The checks behind `World.self_test`. Each rank generates every rank's input, so it knows the expected results."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from abreast.comm.calls import by_rank
from abreast.comm.channel import Tape
from abreast.errors import CollectiveError

World = Any  # world.py imports this module

DTYPES = (
    *(torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.complex64),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool),
)
LARGE = 300_001
"""More float32 values than any transport moves in one step."""
_COMBINE: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "sum": torch.add,
    "min": torch.minimum,
    "max": torch.maximum,
    "product": torch.mul,
}


def self_test(world: World) -> int:
    """Runs all checks even after a failure, so that the ranks stay in sync, and then raises on all ranks."""
    suite = _Suite(world)
    with torch.inference_mode(False), torch.enable_grad():
        for part in PARTS:
            before = suite.count
            part(suite)
            if suite.count == before:
                suite.failed.append(f"{part.__name__} (nothing was checked)")
    if not suite.count:
        raise CollectiveError("The self-test checked nothing.")
    try:
        failures = dict(enumerate(world.all_gather_object(suite.failed)))
    except CollectiveError:
        raise
    except Exception:  # a transport that garbles tensors garbles this too
        failures = {}
        suite.failed.append("all_gather_object")
    failures[world.rank] = suite.failed
    if any(failures.values()):
        lines = {rank: f"{len(names)} wrong, first {'; '.join(names[:3])}" for rank, names in failures.items() if names}
        raise CollectiveError(f"The {world.transport.name} transport failed its self-test:\n{by_rank(lines)}")
    return suite.count


class _Suite:
    def __init__(self, world: World) -> None:
        self.world, self.rank, self.size, self.count = world, world.rank, world.size, 0
        self.failed: list[str] = []
        lacking = {"mps": (torch.float64,), "xla": (torch.complex64,)}.get(world.device.type, ())
        self.dtypes = [dtype for dtype in DTYPES if dtype not in lacking]

    def inputs(self, shape: Callable[[int], tuple[int, ...]], dtype: torch.dtype = torch.float32) -> list[Tensor]:
        """Small whole numbers, different on each rank, which add up exactly in any order."""
        generator = torch.Generator().manual_seed(self.count)
        top = 2 if dtype is torch.bool else 4
        return [
            torch.randint(top, shape(rank), generator=generator, device="cpu").to(dtype) for rank in range(self.size)
        ]

    def mine(self, inputs: list[Tensor]) -> Tensor:
        return inputs[self.rank].to(self.world.device, copy=True)

    def check(self, name: str, actual: Any, expected: Any) -> None:
        self.count += 1
        if isinstance(expected, Tensor):
            alike = isinstance(actual, Tensor) and (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
            right = alike and torch.equal(actual.detach().cpu(), expected)
        else:
            right = actual == expected
        if not right:
            self.failed.append(name)

    def call(self, name: str, inputs: list[Tensor], expected: Tensor, **options: Any) -> None:
        x = self.mine(inputs)
        result = getattr(self.world, name)(x, **options)
        result = result.wait() if options.get("async_op") else result
        label = f"{name} of {x.dtype} {tuple(x.shape)} {options or ''}".strip()
        self.check(label, result, expected)
        result.zero_()
        self.check(f"{label} left its input alone", x, inputs[self.rank])


def _reduced(inputs: list[Tensor], op: str = "sum") -> Tensor:
    half = inputs[0].dtype in (torch.float16, torch.bfloat16)
    return functools.reduce(_COMBINE[op], [x.float() if half else x for x in inputs]).to(inputs[0].dtype)


def dtypes(suite: _Suite) -> None:
    rank, size = suite.rank, suite.size
    for dtype in suite.dtypes:
        xs = suite.inputs(lambda _: (size + 1, 3), dtype)
        for op in ("sum",) if dtype.is_complex else ("sum", "min", "max"):
            suite.call("all_reduce", xs, _reduced(xs, op), op=op)
        factors = [x if other < 4 else torch.ones_like(x) for other, x in enumerate(xs)]
        suite.call("all_reduce", factors, _reduced(factors, "product"), op="product")
        suite.call("all_gather", xs, torch.cat(xs))
        suite.call("broadcast", xs, xs[-1], src=size - 1)
        suite.call("reduce_scatter", xs, _reduced(xs).tensor_split(size)[rank])
        suite.call("all_to_all", xs, torch.cat([x.tensor_split(size)[rank] for x in xs]))


def shapes(suite: _Suite) -> None:
    rank, size = suite.rank, suite.size
    for shape in ((), (0,), (2, 0), (LARGE,)):
        xs = suite.inputs(lambda _, shape=shape: shape)  # type: ignore[misc]
        suite.call("all_reduce", xs, _reduced(xs))
        suite.call("broadcast", xs, xs[size // 2], src=size // 2)
        suite.call("all_gather", xs, torch.stack(xs), stack=True)
        if shape:
            suite.call("all_to_all", xs, torch.cat([x.tensor_split(size)[rank] for x in xs]))
    xs = suite.inputs(lambda _: ())
    suite.call("all_gather", xs, torch.stack(xs))
    xs = [x * size for x in suite.inputs(lambda _: (5,))]
    mean = suite.world.all_reduce(suite.mine(xs), "mean")
    suite.check("a mean", mean.round(), _reduced(xs) / size)  # an accelerator divides by multiplying
    xs = suite.inputs(lambda other: (2, other**2 % 5, 3))
    suite.call("all_gather", xs, torch.cat(xs, 1), dim=1)
    suite.call("all_to_all", xs, torch.cat([x.tensor_split(size, 1)[rank] for x in xs], 1), dim=-2)
    xs = [x.T for x in suite.inputs(lambda _: (3, 4))]
    suite.call("all_reduce", xs, _reduced(xs))
    suite.call("all_gather", xs, torch.stack(xs, -1), dim=-1, stack=True)
    suite.call("reduce_scatter", xs, _reduced(xs, "max").tensor_split(size, 1)[rank], op="max", dim=1)


def containers_and_objects(suite: _Suite) -> None:
    world = suite.world
    xs, ys = suite.inputs(lambda _: (2,)), suite.inputs(lambda _: (3,), torch.int64)
    items = [("x", suite.mine(xs)), ("y", [suite.mine(ys)])]
    result = world.all_reduce(dict(items[:: -1 if suite.rank % 2 else 1]))
    suite.check("a dict", result["x"], _reduced(xs))
    suite.check("a list in a dict", result["y"][0], _reduced(ys))
    values = [{"text": "é" * 1000 * rank} for rank in range(suite.size)]
    for name, expected, options in (
        ("all_gather_object", values, {}),
        ("broadcast_object", values[-1], {"src": suite.size - 1}),
    ):
        try:
            result = getattr(world, name)(values[suite.rank], **options)
        except CollectiveError:
            raise
        except Exception as error:
            result = error
        suite.check(name, result, expected)


def asynchronous(suite: _Suite) -> None:
    world, xs = suite.world, suite.inputs(lambda _: (4,))
    x = suite.mine(xs)
    handles = [world.all_reduce(x, async_op=True), world.barrier(async_op=True), world.all_gather(x, async_op=True)]
    suite.call("broadcast", xs, xs[0])
    suite.check("an asynchronous all_gather", handles[2].wait(), torch.cat(xs))
    suite.check("an asynchronous barrier", handles[1].wait(), None)
    suite.check("an asynchronous all_reduce", handles[0].wait(), _reduced(xs))


def gradients(suite: _Suite) -> None:
    world, xs = suite.world, suite.inputs(lambda rank: (rank + 1, 2))
    weights = suite.inputs(lambda _: (sum(map(len, xs)), 2))
    x = suite.mine(xs).requires_grad_()
    (world.all_gather(x) * suite.mine(weights)).sum().backward()
    suite.check("the gradient of all_gather", x.grad, _reduced(weights).split([len(x) for x in xs])[suite.rank])
    x = suite.mine(weights).requires_grad_()
    (world.all_reduce(x) * suite.mine(weights)).sum().backward()
    suite.check("the gradient of all_reduce", x.grad, _reduced(weights))
    with Tape(world.member, present=suite.rank == 0):
        suite.call("all_gather", xs, xs[0])
        suite.call("all_reduce", weights, weights[0], op="mean")


def sums(suite: _Suite) -> None:
    world = suite.world
    buffer = world.sums.allocate(LARGE, torch.float32, world.device)
    for async_op in (False, True, True):
        xs, ys = suite.inputs(lambda _: (LARGE,)), suite.inputs(lambda _: (3,), suite.dtypes[1])
        flats = [buffer.copy_(xs[suite.rank]), suite.mine(ys)]
        if handle := world.sums.sum(flats, "self-test", async_op):
            handle.wait()
        suite.check("sum_in_place of a summable", flats[0], _reduced(xs))
        suite.check("sum_in_place of a small tensor", flats[1], _reduced(ys))


def groups(suite: _Suite) -> None:
    parts = [list(range(first, suite.size, 2)) for first in range(min(2, suite.size))]
    group, members = suite.world.split(parts), parts[suite.rank % 2]
    xs = suite.inputs(lambda _: (3,))
    suite.check("a group's rank and size", (group.rank, group.size), (suite.rank // 2, len(members)))
    suite.check("a group's all_gather", group.all_gather(suite.mine(xs)), torch.cat([xs[rank] for rank in members]))
    suite.check("a group's all_reduce", group.all_reduce(suite.mine(xs)), _reduced([xs[rank] for rank in members]))


def disagreement(suite: _Suite) -> None:
    world = suite.world
    try:
        world.all_reduce(torch.zeros(1 + suite.rank, device=world.device))
        noticed = False
    except CollectiveError:
        noticed = True
    suite.check("noticing unequal shapes", noticed, suite.size > 1)
    xs = suite.inputs(lambda _: (2,))
    suite.call("all_reduce", xs, _reduced(xs))


PARTS = (dtypes, shapes, containers_and_objects, asynchronous, gradients, sums, groups, disagreement)
