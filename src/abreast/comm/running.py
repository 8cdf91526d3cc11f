"""Running a collective over a tensor, or over a container of them, as one call."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any, NoReturn, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from abreast.comm.calls import Signature, digest_of
from abreast.comm.channel import Channel, Handle
from abreast.comm.collectives import Collective
from abreast.comm.gradients import Origin, attach
from abreast.comm.moves import Reduce
from abreast.comm.transport import Transport
from abreast.tree import MAX_DEPTH, children, rebuild

F = TypeVar("F", bound=Callable[..., Any])
Options = tuple[tuple[str, Any], ...]
_PLAIN = {torch.float32, torch.float64, torch.int32, torch.int64}
_SUM = Reduce()


def uncompiled(function: F) -> F:
    """Like torch.compiler.disable, without the seconds that importing the compiler takes."""
    disabled = torch._disable_dynamo(function)

    def choose(*args: Any, **kwargs: Any) -> Any:
        return (disabled if torch.compiler.is_compiling() else function)(*args, **kwargs)

    # The compiler counts recompilations by code object, so each function gets its own.
    choose.__code__ = choose.__code__.replace(co_name=function.__name__)
    return cast(F, functools.wraps(function)(choose))


@uncompiled
def run(
    channel: Channel,
    device: torch.device,
    name: str,
    kind: Callable[..., Collective],
    tree: Any,
    options: Options,
    async_op: bool,
    out: Any = None,
) -> Any:
    tape, present = channel.member.tape, None
    if tape is not None:
        tape.used, present = True, tape.present
    values = [value for _, value in options]
    tracking = torch.is_grad_enabled()
    shown, agreed, steps, inputs = [], [], [], []
    try:
        leaves = {"": tree} if type(tree) is Tensor else leaves_of(tree)
        for path, leaf in leaves.items():
            if leaf.layout is not torch.strided:
                raise TypeError(f"{name} takes dense tensors. Call .to_dense(), or use all_gather_object.")
            shown.append((path, leaf.dtype, leaf.shape))
            step = kind(leaf, present, *values)
            x = step.x.resolve_conj() if leaf.is_complex() else step.x
            if x.requires_grad:
                step.differentiable, x = tracking, x.detach()
            agreed.append((path, leaf.dtype, step.agreed))
            steps.append(step)
            inputs.append(x.clone() if async_op else x)  # the caller may go on to change its tensor
        if channel.transport.nccl is not None:  # a CPU tensor goes over gloo, where no CUDA tensor would meet it
            options += (("device", ", ".join(leaf.device.type for leaf in leaves.values())),)
        digest = digest_of((name, options, tuple(agreed))) ^ (tape is not None)
    except (TypeError, ValueError) as error:
        refuse(channel, (name, options, tuple(shown)), error)

    def work() -> list[Tensor]:
        if not steps:
            channel.transport.meet(digest)
        return [step.exchange(channel.transport, digest, x) for step, x in zip(steps, inputs, strict=True)]

    def finish(results: list[Tensor]) -> Any:
        done = {}
        for path, step, result in zip(leaves, steps, results, strict=True):
            if result.device != step.x.device:
                result = result.to(step.x.device)
            if step.differentiable and tracking:
                result = attach(step.x, result, step.move, Origin(channel, number, name, present is not False))
            done[path] = step.finish(result)
        return _replace(tree, done, "") if out is None else _copy_into(out, done)

    signature: Signature = (name, options, tuple(shown))
    number = channel.member.issued[channel.name] + 1
    if not async_op:
        return finish(channel.call(signature, work))
    wait = channel.start(signature, device, work)
    return Handle(lambda: finish(wait()))


def is_plain(x: Any) -> bool:
    """Whether `plain_sum` can take `x`."""
    if torch.compiler.is_compiling() or type(x) is not Tensor or x.dtype not in _PLAIN or x.requires_grad:
        return False
    return x.is_cpu and x.layout is torch.strided and x.numel() > 0


def plain_sum(channel: Channel, x: Tensor) -> Tensor:
    """What `run` does for the commonest call, in half the time. One rank may take this way and another that one."""
    signature: Signature = ("all_reduce", (("op", "sum"),), (("", x.dtype, x.shape),))
    return channel.call(signature, _sum, channel.transport, digest_of(signature), x)


def _sum(transport: Transport, digest: int, x: Tensor) -> Tensor:
    transport.expect(digest)
    result = _SUM.run(transport, x)
    return result if result.is_cpu else result.cpu()


def refuse(channel: Channel, signature: Signature, error: Exception) -> NoReturn:
    """Raises `error` if all ranks have it, and else the error that shows each rank's call. Nobody is left waiting."""
    name, options, specs = signature
    channel.call(
        (name, (*options, ("refused", str(error))), specs), channel.transport.meet, digest_of((str(error), (), ()))
    )
    raise error


def leaves_of(tree: Any) -> dict[str, Tensor]:
    """The tensors by path. Sorting matches a mapping's entries by name, in whatever order each rank made them."""
    found: dict[str, Tensor] = {}

    def visit(node: Any, path: str, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise ValueError(f"A value is nested more than {MAX_DEPTH} deep, or holds itself. Flatten it.")
        if isinstance(node, Tensor):
            found[path] = node
        elif isinstance(node, (np.number, np.bool_)) and isinstance(node.item(), (int, float)):
            visit(node.item(), path, depth)
        elif isinstance(node, (bool, int, float)):
            found[path] = torch.tensor(node, dtype=torch.float64 if isinstance(node, float) else None, device="cpu")
        elif (inside := _inside(node, path)) is not None:
            for child_path, child in inside:
                visit(child, child_path, depth + 1)
        elif node is not None:
            raise TypeError(
                f"Expected tensors or numbers, but value{path} is a {type(node).__name__}. "
                "Use all_gather_object or broadcast_object for other things."
            )

    visit(tree, "", 0)
    return dict(sorted(found.items()))


def _inside(node: Any, path: str) -> list[tuple[str, Any]] | None:
    values = children(node)
    if values is None:
        return None
    keys = node if isinstance(node, Mapping) else range(len(values))
    return [(f"{path}[{key!r}]", value) for key, value in zip(keys, values, strict=True)]


def _replace(node: Any, results: dict[str, Tensor], path: str) -> Any:
    if path in results:
        return results[path]
    inside = _inside(node, path)
    return node if inside is None else rebuild(node, [_replace(child, results, at) for at, child in inside])


def _copy_into(out: Any, results: dict[str, Tensor]) -> Any:
    targets = leaves_of(out)
    given, needed = ({path: (x.dtype, tuple(x.shape)) for path, x in xs.items()} for xs in (targets, results))
    if given != needed:
        raise ValueError(f"`out` is {given.get('', given)}, but the result is {needed.get('', needed)}.")
    for path, target in targets.items():
        target.copy_(results[path])
    return out
