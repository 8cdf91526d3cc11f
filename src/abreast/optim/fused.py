"""Stepping Adam, AdamW and SGD through torch's fused kernels, where that changes only the rounding.

The optimizers' own `step` with `fused=True` runs the same kernels. It makes a small model's training step a quarter
slower, and makes each new worker import torch's compiler. The functional `adam` costs about half of that.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer

from abreast import _torch
from abreast.optim.gradients import as_real

Group = dict[str, Any]
KINDS = (Adam, AdamW, SGD)
_ONE = torch.ones((), dtype=torch.float32, device="cpu")


def try_step(optimizer: Optimizer) -> bool:
    """Steps and returns True, if the kernels apply. The optimizer's options and state keep their form."""
    kind = type(optimizer)
    if kind not in KINDS or _torch.has_step_hooks(optimizer):
        return False
    work = [_usable(group) for group in optimizer.param_groups]
    if None in work:
        return False
    with torch.no_grad():
        for group, found in zip(optimizer.param_groups, work, strict=True):
            if found and found[0]:
                (_sgd if kind is SGD else _adam)(optimizer.state, group, *found)
    _torch.mark_stepped(optimizer)
    return True


def step_unless(optimizer: Optimizer, skip: Tensor, rates: list[Tensor]) -> None:
    """A step that the device leaves out where `skip` is 1, with each group's rate from the device too."""
    _torch.mark_stepped(optimizer)
    for group, rate in zip(optimizer.param_groups, rates, strict=True):
        by_dtype: dict[torch.dtype, list[Tensor]] = {}  # a call of a kernel takes only one
        for parameter in group["params"]:
            if parameter.grad is not None:
                by_dtype.setdefault(parameter.dtype, []).append(parameter)
        for parameters in by_dtype.values():
            gradients = [_laid_out(cast(Tensor, parameter.grad).to_dense(), parameter) for parameter in parameters]
            with torch.no_grad():
                apply = _sgd if type(optimizer) is SGD else _adam
                apply(optimizer.state, {**group, "lr": rate}, parameters, gradients, skip)


def step_and_undo_if(optimizer: Optimizer, skip: Tensor, rates: list[Tensor]) -> None:
    """`step_unless` for kernels that cannot skip. It goes parameter by parameter, so that the copies stay small."""
    _torch.mark_stepped(optimizer)
    apply, undo = _sgd if type(optimizer) is SGD else _adam, skip.bool()
    for group, rate in zip(optimizer.param_groups, rates, strict=True):
        for parameter in (parameter for parameter in group["params"] if parameter.grad is not None):
            with torch.no_grad():
                before = {name: value.clone() for name, value in _written(optimizer, parameter).items()}
                gradient = _laid_out(parameter.grad.to_dense(), parameter)
                apply(optimizer.state, {**group, "lr": rate}, [parameter], [gradient])
                for name, value in _written(optimizer, parameter).items():
                    value.copy_(torch.where(undo, before.get(name, 0), value))  # a new state starts at 0


def _written(optimizer: Optimizer, parameter: Tensor) -> dict[str, Tensor]:
    state = optimizer.state.get(parameter, {})
    return {"": parameter, **{name: value for name, value in state.items() if isinstance(value, Tensor)}}


def kernels_can_skip(device: torch.device) -> bool:
    """Whether the fused kernels obey `found_inf`. Before torch 2.13, MPS's Adam ignores it and its SGD refuses it."""
    if device.type != "mps":
        return True
    weight, skip = torch.zeros(1, device=device), torch.ones((), device=device)
    weight.grad = torch.ones_like(weight)
    try:
        for kind in KINDS:
            step_unless(kind([weight]), skip, [skip])
    except RuntimeError:
        return False
    return weight.item() == 0


def counters_to_host(optimizer: Optimizer) -> None:
    """The fused kernels count steps on the device, from where the optimizer's own code would read each one back."""
    for group in optimizer.param_groups if type(optimizer) in KINDS else ():
        if not (group["fused"] or group.get("capturable")):
            states = [optimizer.state.get(parameter, {}) for parameter in group["params"]]
            states = [state for state in states if "step" in state and not state["step"].is_cpu]
            counts = torch.stack([state["step"] for state in states]).cpu() if states else ()
            for state, count in zip(states, counts, strict=True):
                state["step"] = count.clone()


def _usable(group: Group) -> tuple[list[Tensor], list[Tensor]] | None:
    """The group's parameters that have gradients, and those; None if the kernels cannot or should not take it."""
    chosen = group["foreach"] is not None or group["fused"] is False
    if chosen or group["differentiable"] or group.get("capturable") or group.get("amsgrad"):
        return None
    if isinstance(group["lr"], Tensor) or isinstance(group.get("betas", (0,))[0], Tensor):
        return None
    parameters, gradients = [], []
    for parameter in group["params"]:
        gradient = parameter.grad
        if gradient is None:
            continue
        # The kernels walk memory in order, so the layouts must agree.
        if type(gradient) is not Tensor or gradient.is_sparse or gradient.stride() != parameter.stride():
            return None
        parameters.append(parameter)
        gradients.append(gradient)
    if parameters:
        first = parameters[0]
        dtype, index = first.dtype, first.get_device()
        if dtype not in (torch.float32, torch.float64) or not (first.is_cpu or first.is_cuda):
            return None
        for parameter in parameters:
            if parameter.dtype is not dtype or parameter.get_device() != index or not _dense(parameter):
                return None
    return parameters, gradients


def _dense(tensor: Tensor) -> bool:
    return tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last)


def _laid_out(value: Tensor, parameter: Tensor) -> Tensor:
    return value if value.stride() == parameter.stride() else torch.empty_like(parameter).copy_(value)


def _real(*lists: list[Tensor]) -> Sequence[list[Tensor]]:
    """The kernels take no complex numbers. The first list is the parameters, which have one dtype."""
    return [list(map(as_real, tensors)) for tensors in lists] if lists[0][0].is_complex() else lists


def _adam(
    states: Any, group: Group, parameters: list[Tensor], gradients: list[Tensor], skip: Tensor | None = None
) -> None:
    means, squares, steps = [], [], []
    on_host = parameters[0].is_cpu
    for parameter in parameters:
        state = states[parameter]
        if not state:
            state["step"] = torch.zeros((), dtype=torch.float32, device=parameter.device)
            state["exp_avg"], state["exp_avg_sq"] = torch.zeros_like(parameter), torch.zeros_like(parameter)
        elif not on_host and state["step"].is_cpu:
            state["step"] = state["step"].to(parameter.device, torch.float32)
        if parameter.ndim > 1 and not (state["exp_avg"].stride() == state["exp_avg_sq"].stride() == parameter.stride()):
            for name in ("exp_avg", "exp_avg_sq"):  # a state that was loaded may be laid out differently
                state[name] = _laid_out(state[name], parameter)
        means.append(state["exp_avg"])
        squares.append(state["exp_avg_sq"])
        steps.append(state["step"])
    if on_host:
        _torch.foreach_add(steps, _ONE, alpha=1.0)
    else:
        _torch.foreach_add(steps, 1)
    kernel = _torch.fused_adamw if group["decoupled_weight_decay"] else _torch.fused_adam
    beta1, beta2 = group["betas"]
    parameters, gradients, means, squares = _real(parameters, gradients, means, squares)
    kernel(
        parameters,
        gradients,
        means,
        squares,
        [],
        steps,
        lr=group["lr"],
        beta1=beta1,
        beta2=beta2,
        weight_decay=group["weight_decay"],
        eps=group["eps"],
        amsgrad=False,
        maximize=group["maximize"],
        found_inf=skip,
    )
    if skip is not None:
        _torch.foreach_sub(steps, [skip] * len(steps))


def _sgd(
    states: Any, group: Group, parameters: list[Tensor], gradients: list[Tensor], skip: Tensor | None = None
) -> None:
    # A parameter's first step fills its momentum, and the kernel takes one such flag per call.
    calls: dict[bool, tuple[list[Tensor], list[Tensor], list[Tensor]]] = {}
    for parameter, gradient in zip(parameters, gradients, strict=True):
        first = bool(group["momentum"]) and states[parameter].get("momentum_buffer") is None
        weights, slopes, momenta = calls.setdefault(first, ([], [], []))
        weights.append(parameter)
        slopes.append(gradient)
        if group["momentum"]:
            state = states[parameter]
            momenta.append(torch.zeros_like(parameter) if first else _laid_out(state["momentum_buffer"], parameter))
            state["momentum_buffer"] = momenta[-1]
    options = {name: group[name] for name in ("weight_decay", "momentum", "lr", "dampening", "nesterov", "maximize")}
    for first, tensors in calls.items():
        _torch.fused_sgd(*_real(*tensors), **options, is_first_step=first and skip is None, found_inf=skip)
