"""Runs a collective on a tensor, or on a nested container of tensors, as one call."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any, NoReturn, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from abreast import _torch
from abreast.comm.autograd import Origin, attach
from abreast.comm.calls import Signature, digest_of
from abreast.comm.channel import Channel, Handle
from abreast.comm.collectives import Collective
from abreast.comm.primitives import Reduce
from abreast.comm.transport import Transport
from abreast.tree import MAX_DEPTH, children, rebuild

F = TypeVar("F", bound=Callable[..., Any])
Options = tuple[tuple[str, Any], ...]
_FAST_DTYPES = {torch.float32, torch.float64, torch.int32, torch.int64}
_SUM = Reduce()


def disable_compile(function: F) -> F:
    """Like `torch.compiler.disable`, but without importing the compiler, which takes seconds."""
    disabled = _torch.disable_compiler(function)

    def choose(*args: Any, **kwargs: Any) -> Any:
        return (disabled if torch.compiler.is_compiling() else function)(*args, **kwargs)

    # The compiler counts recompilations by code object, so each function gets its own.
    choose.__code__ = choose.__code__.replace(co_name=function.__name__)
    return cast(F, functools.wraps(function)(choose))


@disable_compile
def run_collective(
    channel: Channel,
    device: torch.device,
    name: str,
    kind: Callable[..., Collective],
    tree: Any,
    options: Options,
    async_op: bool,
    out: Any = None,
) -> Any:
    """Applies the collective `kind`, with `options` as its arguments, to each tensor in `tree`."""
    tape, present = channel.member.tape, None
    if tape is not None:
        tape.used, present = True, tape.present
    values = [value for _, value in options]
    grad_enabled = torch.is_grad_enabled()
    specs, common_specs, ops, inputs = [], [], [], []
    try:
        leaves = {"": tree} if type(tree) is Tensor else _leaves(tree)
        for path, leaf in leaves.items():
            if leaf.layout is not torch.strided:
                raise TypeError(f"{name} takes dense tensors. Call .to_dense(), or use all_gather_object.")
            specs.append((path, leaf.dtype, leaf.shape))
            op = kind(leaf, present, *values)
            x = op.x.resolve_conj() if leaf.is_complex() else op.x
            if x.requires_grad:
                op.differentiable, x = grad_enabled, x.detach()
            common_specs.append((path, leaf.dtype, op.common_shape))
            ops.append(op)
            inputs.append(x.clone() if async_op else x)  # the caller may modify its tensor meanwhile
        if channel.transport.nccl is not None:  # gloo carries CPU tensors and NCCL the others, so devices must agree
            options += (("device", ", ".join(leaf.device.type for leaf in leaves.values())),)
        digest = digest_of((name, options, tuple(common_specs))) ^ (tape is not None)
    except (TypeError, ValueError) as error:
        raise_on_all_ranks(channel, (name, options, tuple(specs)), error)

    def work() -> list[Tensor]:
        if not ops:
            channel.transport.meet(digest)
        return [op.exchange(channel.transport, digest, x) for op, x in zip(ops, inputs, strict=True)]

    def finish(results: list[Tensor]) -> Any:
        done = {}
        for path, op, result in zip(leaves, ops, results, strict=True):
            if result.device != op.x.device:
                result = result.to(op.x.device)
            if op.differentiable and grad_enabled:
                result = attach(op.x, result, op.primitive, Origin(channel, number, name, present is not False))
            done[path] = op.finish(result)
        return _replace(tree, done, "") if out is None else _copy_into(out, done)

    signature: Signature = (name, options, tuple(specs))
    number = channel.member.issued[channel.name] + 1
    if not async_op:
        return finish(channel.call(signature, work))
    wait = channel.start(signature, device, work)
    return Handle(lambda: finish(wait()))


def has_fast_sum(x: Any) -> bool:
    """Whether `fast_sum` can take `x`."""
    if torch.compiler.is_compiling() or type(x) is not Tensor or x.dtype not in _FAST_DTYPES or x.requires_grad:
        return False
    return x.is_cpu and x.layout is torch.strided and x.numel() > 0


def fast_sum(channel: Channel, x: Tensor) -> Tensor:
    """The fast path for the most common call. It takes half the time of `run_collective`, and can pair with it."""
    signature: Signature = ("all_reduce", (("op", "sum"),), (("", x.dtype, x.shape),))
    return channel.call(signature, _sum, channel.transport, digest_of(signature), x)


def _sum(transport: Transport, digest: int, x: Tensor) -> Tensor:
    transport.expect(digest)
    result = _SUM.run(transport, x)
    return result if result.is_cpu else result.cpu()


def raise_on_all_ranks(channel: Channel, signature: Signature, error: Exception) -> NoReturn:
    """Raises `error` if all ranks have the same one, or else a mismatch error. Either way no rank is left waiting."""
    name, options, specs = signature
    channel.call(
        (name, (*options, ("refused", str(error))), specs), channel.transport.meet, digest_of((str(error), (), ()))
    )
    raise error


def _leaves(tree: Any) -> dict[str, Tensor]:
    """The tensors by path. Sorting matches a mapping's entries by name, whatever their order on each rank."""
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
        elif (inside := _children(node, path)) is not None:
            for child_path, child in inside:
                visit(child, child_path, depth + 1)
        elif node is not None:
            raise TypeError(
                f"Expected tensors or numbers, but value{path} is a {type(node).__name__}. "
                "Use all_gather_object or broadcast_object for other things."
            )

    visit(tree, "", 0)
    return dict(sorted(found.items()))


def _children(node: Any, path: str) -> list[tuple[str, Any]] | None:
    values = children(node)
    if values is None:
        return None
    keys = node if isinstance(node, Mapping) else range(len(values))
    return [(f"{path}[{key!r}]", value) for key, value in zip(keys, values, strict=True)]


def _replace(node: Any, results: dict[str, Tensor], path: str) -> Any:
    if path in results:
        return results[path]
    inside = _children(node, path)
    return node if inside is None else rebuild(node, [_replace(child, results, at) for at, child in inside])


def _copy_into(out: Any, results: dict[str, Tensor]) -> Any:
    targets = _leaves(out)
    given, needed = ({path: (x.dtype, tuple(x.shape)) for path, x in xs.items()} for xs in (targets, results))
    if given != needed:
        raise ValueError(f"`out` is {given.get('', given)}, but the result is {needed.get('', needed)}.")
    for path, target in targets.items():
        target.copy_(results[path])
    return out
