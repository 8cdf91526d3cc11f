"""The device's kernels: the CPU's, run on the same bytes, with the checks and host syncs of the real ones."""

import functools
import threading

import torch
from torch import Tensor

from tests.simulator import KIND, device
from tests.simulator.device import CPU, map_values, tensors_in
from tests.simulator.graphs import launch

METADATA_ONLY = {
    *("as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex"),
    *("resize_", "set_", "is_set_to"),
}
FUSED = {"_fused_adam_", "_fused_adamw_", "_fused_sgd_"}
TAKE_CPU_INDICES = {"index", "_index_put_impl_"}
TAKE_CPU_SCALARS = {"fill_", "masked_fill_", "index_fill_", "_index_put_impl_", *FUSED}

_drawing = threading.RLock()


def kernels():
    """By operator name."""
    aten = torch.ops.aten
    names = [name for name in torch._C._dispatch_get_registrations_for_dispatch_key("CPU") if name.startswith("aten::")]
    names += ["aten::convolution", "aten::convolution_backward"]
    return {name: functools.partial(_run, name) for name in names} | {
        "aten::copy_": _copy,
        "aten::record_stream": lambda *_: None,
        "aten::empty.memory_format": functools.partial(_empty, aten.empty.memory_format),
        "aten::empty_strided": functools.partial(_empty, aten.empty_strided.default),
    }


def attention(query, key, value, mask=None, *args, **kwargs):
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=query.dtype).masked_fill(~mask, -torch.inf)
    return torch.ops.aten._scaled_dot_product_attention_math(query, key, value, mask, *args, **kwargs)[0]


def _run(name, *args, **kwargs):
    op, base, outputs = _look_up(name)
    if base in METADATA_ONLY:
        return op.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **kwargs)
    devices, twins, on_cpu = set(), {}, []

    def lower(value):
        if isinstance(value, torch.device):
            devices.add(torch.device(KIND, device.index_of(value)))
            return CPU
        if not isinstance(value, Tensor):
            return value
        if value.is_cpu:
            on_cpu.append(value)
            return value
        devices.add(value.device)
        if id(value) not in twins:
            twins[id(value)] = value, device.to_host(value)
        return twins[id(value)][1]

    low_args, low_kwargs = map_values(lower, args), {key: map_values(lower, value) for key, value in kwargs.items()}
    written = tensors_in([args[place] if place < len(args) else kwargs.get(key) for place, key in outputs])
    if not all(_takes_from_cpu(op, base, tensor, args, written) for tensor in on_cpu):
        devices.add(CPU)
    if len(devices) > 1:
        found = sorted(map(str, devices))
        raise RuntimeError(f"Expected all tensors to be on the same device, but found {found} in {op}")
    (where,) = devices
    if base in FUSED:
        _check_fused(base, low_args, low_kwargs)
    if base in TAKE_CPU_INDICES:
        if any(index.is_cpu or index.dtype == torch.bool for index in tensors_in(args[1])):
            device.sync("indexing with a mask or a CPU tensor", where)
    elif torch.Tag.data_dependent_output in op.tags or torch.Tag.dynamic_output_shape in op.tags:
        device.sync(base, where)

    kernel = functools.partial(op, *low_args, **low_kwargs)
    if torch.Tag.nondeterministic_seeded in op.tags:
        kernel = functools.partial(_draw, kernel, device.generators[where.index])
    result = launch(kernel, [twins[id(tensor)][1] for tensor in written])
    for tensor in written:
        if (twin := twins[id(tensor)][1]).shape != tensor.shape:  # an `out` that was resized
            launch(functools.partial(device.to_host(tensor.resize_(twin.shape)).copy_, twin), [])
    originals = {id(twin): original for original, twin in twins.values()}

    def lift(value):
        if not isinstance(value, Tensor):
            return value
        return originals[id(value)] if id(value) in originals else device.to_device(value, where)

    return map_values(lift, result)


@functools.cache
def _look_up(name):
    """The operator, its name without the overload, and the place and name of each argument that it writes to."""
    base, _, overload = name.removeprefix("aten::").partition(".")
    op = getattr(getattr(torch.ops.aten, base), overload or "default")
    arguments = enumerate(op._schema.arguments)
    return op, base, [(place, each.name) for place, each in arguments if each.alias_info and each.alias_info.is_write]


def _takes_from_cpu(op, base, tensor, args, written):
    if base in TAKE_CPU_INDICES and tensor is not args[0] and not tensor.is_floating_point():
        return True
    if base == "cat" and tensor.shape == (0,):
        return True
    takes_scalars = torch.Tag.pointwise in op.tags or base in TAKE_CPU_SCALARS
    return takes_scalars and not tensor.ndim and not any(tensor is output for output in written)


def _check_fused(base, args, kwargs):
    """The conditions of the real fused optimizers."""
    if not device.fused_kernels_skip and kwargs.get("found_inf") is not None:
        if base == "_fused_sgd_":
            raise RuntimeError("grad_scale and found_inf are not supported on MPS")
        kwargs["found_inf"] = None
    if len({tensor.dtype for tensors in args[:3] for tensor in tensors}) > 1:
        raise RuntimeError("params, grads, exp_avgs, and exp_avg_sqs must have same dtype, device, and layout")
    if isinstance(kwargs.get("lr"), Tensor) and kwargs["lr"].dtype != torch.float32:
        raise RuntimeError("expected scalar type Float but found Double (lr)")


def _draw(kernel, generator):
    """Runs a random kernel on the device's generator, and leaves the CPU's as it was."""
    with _drawing:
        kept = torch.default_generator.get_state()
        torch.default_generator.set_state(generator.get_state())
        try:
            return kernel()
        finally:
            generator.set_state(torch.default_generator.get_state())
            torch.default_generator.set_state(kept)


def _copy(target, source, non_blocking=False):
    if not isinstance(source, Tensor):  # a wrapped number arrives as a Python one
        return target.fill_(source)
    if source.is_meta:
        raise NotImplementedError("Cannot copy out of meta tensor; no data!")
    on_cpu = source.is_cpu and not any(_same_memory(source, each) for each in list(device.stand_ins))
    if target.is_cpu != on_cpu and target.numel() and (not non_blocking or device.capturing):
        what, on_device = ("copy to the host", source) if target.is_cpu else ("blocking copy to the device", target)
        device.sync(what, on_device.device)
    twin = device.to_host(target)
    launch(functools.partial(twin.copy_, device.to_host(source)), [twin])
    return target


def _same_memory(one, other):
    return one.untyped_storage().data_ptr() == other.untyped_storage().data_ptr()


def _empty(op, *args, pin_memory=None, **kwargs):
    return device.to_device(op(*args, **{**kwargs, "device": CPU}), kwargs["device"])
