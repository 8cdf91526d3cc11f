"""Moving and casting a model so that its ties and the optimizer's references hold."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from abreast._torch import can_assign_data, casting_optimizer_state, own_buffers, own_parameters
from abreast.errors import SetupError
from abreast.model import Model
from abreast.optim.gradients import is_dtensor, parameters_of
from abreast.optim.state import follow_complex_parameters
from abreast.precision import Formats, cast_layers, dtype_for, is_rotary, needs_no_master
from abreast.references import modules_used_by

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
                    _move_parameter(parameter, device, None if needs_no_master(parameter, formats) else dtype, moved)
            for name, buffer in own_buffers(layer).items():
                wanted = None if is_rotary(name, formats) else dtype
                if buffer is not None and _differs(buffer, device, wanted):
                    own_buffers(layer)[name] = moved.setdefault(buffer, _converted(buffer, device, wanted))
        if (
            device is not None
            and len(moved) > before
            and not any(is_dtensor(p) or p.is_meta for p in module.parameters())
        ):
            module.to(device)  # lets layers that keep more, such as an RNN's flat weights, follow
    for optimizer in optimizers:
        for outsider in parameters_of(optimizer):
            if outsider not in seen:
                _move_parameter(outsider, device, formats.stored, moved)
        if moved and optimizer.state:
            with casting_optimizer_state():
                optimizer.load_state_dict(optimizer.state_dict())
            follow_complex_parameters(optimizer)


@contextmanager
def uncast_afterwards(modules: Sequence[nn.Module], optimizers: Iterable[Optimizer]) -> Iterator[None]:
    """Undoes a cast by `place` with the tensors from before it, so that only what was written stays rounded."""
    states = [(optimizer, dict(optimizer.state)) for optimizer in optimizers]
    tensors = [parameter for optimizer, _ in states for parameter in parameters_of(optimizer)]
    tensors += [parameter for module in modules for parameter in module.parameters()]
    parameters = {parameter: parameter.data for parameter in tensors if not is_lazy(parameter)}
    buffers = [(own_buffers(layer), dict(own_buffers(layer))) for module in modules for layer in module.modules()]
    try:
        yield
    finally:
        for parameter, data in parameters.items():
            if not data.is_meta and can_assign_data(parameter, data):
                parameter.data = data
        for live, before in buffers:
            for name, buffer in before.items():
                if buffer is not None and not buffer.is_meta and (now := live.get(name)) is not None:
                    live[name] = _uncast(now, buffer)
        for optimizer, state in states:
            optimizer.state.update(state)


@torch.no_grad()
def _uncast(now: Tensor, original: Tensor) -> Tensor:
    """The buffer from before the cast, with what the step has written since."""
    if now is original or is_lazy(original) or original.layout != torch.strided or original.is_quantized:
        return original
    if now.shape != original.shape:
        return now.to(original.device, original.dtype)
    if (value := _as_before(now, original)) is not original:
        overwrite(original, value)
    return original


class BorrowedModules:
    """Modules that a step uses but that are not trained, such as a teacher. `give_back` undoes their move and cast."""

    def __init__(self, model: nn.Module, optimizers: Iterable[Optimizer]) -> None:
        self._model, self._optimizers = model, list(optimizers)
        self._before: dict[nn.Module, dict[str, Tensor]] = {}
        self._functions: set[object] = set()

    def note(self, modules: Sequence[nn.Module]) -> None:
        """Call it before they are placed."""
        if not modules:
            return
        layers, owned = set(self._model.modules()), {*self._model.parameters(), *self._model.buffers()}
        trained = {parameter for optimizer in self._optimizers for parameter in parameters_of(optimizer)} - owned
        for module in modules:
            if trained.isdisjoint(module.parameters()):  # else it stays with the model and the optimizer's state
                for layer in set(module.modules()) - layers - self._before.keys():
                    tensors = {**own_parameters(layer), **own_buffers(layer)}
                    self._before[layer] = {
                        name: tensor.data if isinstance(tensor, nn.Parameter) else tensor
                        for name, tensor in tensors.items()
                        if tensor is not None and tensor not in owned and not (is_lazy(tensor) or tensor.is_meta)
                    }

    def bring(self, function: Callable[..., Any], device: torch.device, formats: Formats) -> None:
        """Places the modules of a function that was given after the set-up."""
        key = getattr(function, "func", function)  # a loop may make its lambda or partial anew for each batch
        key = getattr(key, "__code__", None) or id(key)
        if key not in self._functions:
            self._functions.add(key)
            layers = set(self._model.modules())
            if modules := [module for module in modules_used_by(function) if module not in layers]:
                self.note(modules)
                place([self._model, *modules], [], device, formats)

    @torch.no_grad()
    def give_back(self, trained: bool) -> None:
        """After training they stay like the model, with which they may be used again, unless that has rounded them."""
        changed = [
            (layer, name, now, original)
            for layer, tensors in self._before.items()
            for name, original in tensors.items()
            if (now := own_parameters(layer).get(name, own_buffers(layer).get(name))) is not None
            and (now.dtype, now.device) != (original.dtype, original.device)
        ]
        self._before, self._functions = {}, set()
        if trained and not any(_rounds(original.dtype, now.dtype) for *_, now, original in changed):
            return
        restored: dict[Tensor, Tensor] = {}  # so that a buffer which layers share stays shared
        for layer, name, now, original in changed:
            if now not in restored:
                restored[now] = _as_before(now.data, original)
            if isinstance(now, nn.Parameter):
                _assign(now, restored[now])
            else:
                own_buffers(layer)[name] = restored[now]


def _rounds(source: torch.dtype, target: torch.dtype) -> bool:
    return source != target and target.itemsize <= source.itemsize


def _as_before(now: Tensor, original: Tensor) -> Tensor:
    """`now` in the dtype and on the device of `original`, whose values stay unrounded where nothing changed them."""
    now = now.to(original.device)
    if now.shape != original.shape or now.layout != torch.strided:
        return now.to(original.dtype)
    same = now == original.to(now.dtype)
    return original if same.all() else torch.where(same, original, now.to(original.dtype))


def _differs(tensor: Tensor, device: torch.device | None, dtype: torch.dtype | None) -> bool:
    return dtype_for(tensor, dtype) != tensor.dtype or (device is not None and tensor.device != device)


def _converted(tensor: Tensor, device: torch.device | None, dtype: torch.dtype | None) -> Tensor:
    return tensor.to(device=device, dtype=dtype_for(tensor, dtype))


@torch.no_grad()
def _move_parameter(
    parameter: Tensor, device: torch.device | None, dtype: torch.dtype | None, moved: dict[Tensor, Tensor]
) -> None:
    device = None if parameter.is_meta else device  # its values are on the disk
    if _differs(parameter, device, dtype) and not is_dtensor(parameter):  # a shard may be on the host by choice
        _assign(parameter, _converted(parameter.data, device, dtype))
        moved[parameter] = parameter


def _assign(parameter: Tensor, value: Tensor) -> None:
    parameter.grad = None
    if can_assign_data(parameter, value):
        parameter.data = value
    else:
        swap_in(parameter, value)


def _refuse_float64(modules: Sequence[nn.Module], formats: Formats) -> None:
    named = (pair for module in modules for pair in (*module.named_parameters(), *module.named_buffers()))
    wide = [name for name, tensor in named if dtype_for(tensor, formats.stored) in (torch.float64, torch.complex128)]
    if wide or formats.stored is torch.float64:
        raise SetupError(
            f"MPS has no float64, which {'this precision' if formats.stored else repr(wide[0])} needs. "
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


def set_value(tensor: Tensor, value: Tensor) -> None:
    """Gives the very same object a value, which may take it to or from the meta device."""
    tensor.grad = None
    if tensor.is_meta == value.is_meta:
        tensor.data = value
    else:
        swap_in(tensor, value)


def overwrite(tensor: Tensor, value: Tensor) -> None:
    """`tensor.copy_(value)`, also where `tensor` is an expanded view."""
    if tensor.layout == torch.strided and tensor.numel():
        for dim, stride in enumerate(tensor.stride()):
            if stride == 0:
                tensor, value = tensor.narrow(dim, 0, 1), value.narrow(dim, 0, 1)
    with torch.inference_mode() if tensor.is_inference() else nullcontext():
        tensor.copy_(value)


def make_room(model: Model, weights: Mapping[str, Any], absent: Container[str]) -> None:
    """Allocates what `weights` need: tensors that are lazy or on the meta device here, and tensors of another shape.

    Those that are `absent` get no values.
    """
    for name, tensor in (*model.module.named_parameters(), *model.module.named_buffers()):
        if tensor.is_meta and name not in absent:
            swap_in(tensor, torch.empty_like(tensor, device=CPU))
    for name, tensor in (*model.module.named_parameters(), *model.module.named_buffers()):
        if is_lazy(tensor) and isinstance(value := weights.get(model.plain_key(name)), Tensor) and not is_lazy(value):
            tensor.materialize(value.shape)  # type: ignore[attr-defined]
    for key, parameter in model.parameters().items():
        if isinstance(value := weights.get(key), Tensor) and not is_lazy(parameter) and parameter.shape != value.shape:
            parameter.grad, parameter.data = None, parameter.data.new_empty(value.shape)
    for prefix, layer in model.layers():
        for name, buffer in own_buffers(layer).items():
            value = weights.get(prefix + name)
            if isinstance(value, Tensor) and (buffer is None or (not is_lazy(buffer) and buffer.shape != value.shape)):
                own_buffers(layer)[name] = torch.empty_like(value, device=CPU if buffer is None else buffer.device)
