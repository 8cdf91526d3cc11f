"""Moving and casting a model so that its ties and the optimizer's references hold."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from abreast._torch import can_assign_data, casting_optimizer_state, own_buffers, own_parameters
from abreast.errors import SetupError
from abreast.model import Model
from abreast.optim.gradients import parameters_of
from abreast.precision import Formats, cast_layers

CPU = torch.device("cpu")


def place(
    modules: Sequence[nn.Module], optimizers: Iterable[Optimizer], device: torch.device | None, formats: Formats
) -> None:
    """Puts all tensors on `device` (None leaves them where they are), and casts them. The model comes first."""
    if device is not None and device.type == "mps":
        _refuse_float64(modules, formats)
    moved: dict[Tensor, Tensor] = {}
    seen: set[Tensor] = set()
    for index, module in enumerate(modules):
        before = len(moved)
        # Where the model returns float32, the modules around it, such as a loss, stay as they are.
        cast = set(cast_layers(module, formats)) if formats.stored and not (index and formats.fp32_outside) else set()
        for layer in module.modules():
            dtype = formats.stored if layer in cast else None
            for parameter in own_parameters(layer).values():
                if parameter is not None and parameter not in seen:
                    seen.add(parameter)
                    _move_parameter(parameter, device, dtype, moved)
            for name, buffer in own_buffers(layer).items():
                if buffer is not None and _differs(buffer, device, dtype):
                    own_buffers(layer)[name] = moved.setdefault(buffer, _converted(buffer, device, dtype))
        if device is not None and len(moved) > before:
            module.to(device)  # lets layers that keep more, such as an RNN's flat weights, follow
    for optimizer in optimizers:
        for outsider in parameters_of(optimizer):
            if outsider not in seen:
                _move_parameter(outsider, device, formats.stored, moved)
        if moved and optimizer.state:
            with casting_optimizer_state():
                optimizer.load_state_dict(optimizer.state_dict())


@contextmanager
def uncast_afterwards(module: nn.Module, optimizers: Iterable[Optimizer]) -> Iterator[None]:
    """Undoes a cast by `place` with the tensors from before it, so that nothing stays rounded."""
    parameters = {parameter: parameter.data for parameter in module.parameters() if not is_lazy(parameter)}
    buffers = [(own_buffers(layer), dict(own_buffers(layer))) for layer in module.modules()]
    states = [(optimizer, dict(optimizer.state)) for optimizer in optimizers]
    try:
        yield
    finally:
        for parameter, data in parameters.items():
            if not data.is_meta and can_assign_data(parameter, data):
                parameter.data = data
        for live, before in buffers:
            live.update({name: buffer for name, buffer in before.items() if buffer is not None and not buffer.is_meta})
        for optimizer, state in states:
            optimizer.state.update(state)


def _differs(tensor: Tensor, device: torch.device | None, dtype: torch.dtype | None) -> bool:
    recast = dtype is not None and tensor.is_floating_point() and tensor.dtype != dtype
    return recast or (device is not None and tensor.device != device)


def _converted(tensor: Tensor, device: torch.device | None, dtype: torch.dtype | None) -> Tensor:
    return tensor.to(device=device, dtype=dtype if tensor.is_floating_point() else None)


@torch.no_grad()
def _move_parameter(
    parameter: Tensor, device: torch.device | None, dtype: torch.dtype | None, moved: dict[Tensor, Tensor]
) -> None:
    if not _differs(parameter, device, dtype):
        return
    value = _converted(parameter.data, device, dtype)
    parameter.grad = None
    if can_assign_data(parameter, value):
        parameter.data = value
    else:
        swap_in(parameter, value)
    moved[parameter] = parameter


def _refuse_float64(modules: Sequence[nn.Module], formats: Formats) -> None:
    named = (pair for module in modules for pair in (*module.named_parameters(), *module.named_buffers()))
    wide = [name for name, tensor in named if tensor.dtype is torch.float64 and not formats.stored]
    if wide or formats.stored is torch.float64:
        raise SetupError(
            f"MPS has no float64, which {repr(wide[0]) if wide else 'this precision'} needs. "
            'Use float32, or devices="cpu".'
        )


def like(tensor: Tensor, value: Tensor) -> Tensor:
    """`value`, as a Parameter if `tensor` is one."""
    return nn.Parameter(value, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else value


def swap_in(tensor: Tensor, value: Tensor) -> None:
    """Gives the very same object a value on another kind of device, so that ties and references hold."""
    twin = like(tensor, value)
    vars(twin).update(vars(tensor))
    torch.utils.swap_tensors(tensor, twin)


def overwrite(tensor: Tensor, value: Tensor) -> None:
    """`tensor.copy_(value)`, also where `tensor` is an expanded view."""
    if not tensor.is_sparse and tensor.numel():
        for dim, stride in enumerate(tensor.stride()):
            if stride == 0:
                tensor, value = tensor.narrow(dim, 0, 1), value.narrow(dim, 0, 1)
    tensor.copy_(value)


def make_room(model: Model, weights: Mapping[str, Any]) -> None:
    """Allocates what `weights` need: tensors that are on the meta device here, and buffers of another shape."""
    tensors: list[Tensor] = [*model.module.parameters(), *model.module.buffers()]
    for tensor in tensors:
        if tensor.is_meta:
            swap_in(tensor, torch.empty_like(tensor, device=CPU))
    for prefix, layer in model.layers():
        for name, buffer in own_buffers(layer).items():
            value = weights.get(prefix + name)
            if isinstance(value, Tensor) and (buffer is None or (not is_lazy(buffer) and buffer.shape != value.shape)):
                own_buffers(layer)[name] = torch.empty_like(value, device=CPU if buffer is None else buffer.device)


def modules_used_by(function: Any, depth: int = 3) -> list[nn.Module]:
    """The modules that a step refers to by name, such as a loss with class weights."""
    if isinstance(function, nn.Module):
        return [function]
    if depth == 0:
        return []
    reached: Iterable[Any] = ()
    if isinstance(function, functools.partial):
        reached = [function.func, *function.args, *function.keywords.values()]
    elif inspect.ismethod(function):
        reached = [function.__func__, function.__self__, *getattr(function.__self__, "__dict__", {}).values()]
    elif inspect.isfunction(function):
        reached = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        reached += [function.__globals__.get(name) for name in function.__code__.co_names]
        reached += [cell.cell_contents for cell in function.__closure__ or () if cell != type(cell)()]
    elif isinstance(function, Mapping):
        reached = [value for value in function.values() if callable(value)]
    elif callable(function) and not isinstance(function, type):
        reached = getattr(function, "__dict__", {}).values()
    return [module for value in reached for module in modules_used_by(value, depth - 1)]
