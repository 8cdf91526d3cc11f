"""Points torch's dispatcher, `torch.cuda` or `torch.mps`, and torch.distributed at the simulated devices."""

import contextlib
import ctypes
import functools
import types
import warnings

import torch
import torch.distributed as dist

from tests.simulator import COUNT, KIND, device, graphs, kernels, nccl
from tests.simulator.device import generators, index_of

_libraries = []


def install():
    _register("aten", kernels.kernels())
    _patch_storage()
    vars(getattr(torch, KIND)).update(_device_module())
    if KIND == "cuda":
        vars(torch.cuda).update(_cuda_module())
        ops = {f"c10d::{name}": functools.partial(nccl.default_group_op, name) for name in nccl.DEFAULT_GROUP_OPS}
        _register("c10d", ops)
        torch.Tensor.record_stream = lambda tensor, stream: None
        dist.is_nccl_available, dist.ProcessGroupNCCL = lambda: True, nccl.ProcessGroup
        dist.Logger.set_runtime_stats_and_log = lambda logger: None  # DDP's timer needs real CUDA events
        dist.get_default_backend_for_device = lambda device: "gloo"
        dist.distributed_c10d._get_split_source = lambda group: None  # only NCCL makes a group by splitting another
    else:  # torch would ask a table of MPS kernels that this build lacks
        _register("aten", {"aten::scaled_dot_product_attention": kernels.attention}, key="AutogradMPS")


def _register(namespace, functions, key=None):
    key = key or KIND.upper()
    _libraries.append(library := torch.library.Library(namespace, "IMPL", key))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of each kernel that replaces a generic one
        for name, function in functions.items():
            library.m.impl(name, key, function, False)


def _patch_storage():
    resize_on_cpu = torch.UntypedStorage.resize_

    def resize(storage, size):
        if storage.device.type != KIND:
            return resize_on_cpu(storage, size)
        device.shim.resize_storage(ctypes.c_void_p(storage._cdata), ctypes.c_int64(size))
        return storage

    def as_tensor(storage):
        return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)

    torch.UntypedStorage.resize_ = resize
    torch.UntypedStorage.to = lambda storage, *, device, **_: as_tensor(storage).to(device).untyped_storage()
    torch.UntypedStorage.clone = lambda storage: as_tensor(storage).clone().untyped_storage()


def _device_module():
    return {
        "is_available": lambda: True,
        "device_count": lambda: COUNT,
        "_lazy_init": lambda: None,
        "manual_seed": lambda seed: generators[index_of()].manual_seed(seed),
        "manual_seed_all": lambda seed: [generator.manual_seed(seed) for generator in generators],
        "get_rng_state": lambda device=None: generators[index_of(device)].get_state(),
        "set_rng_state": lambda state, device=None: generators[index_of(device)].set_state(state),
        "synchronize": lambda where=None: device.sync("synchronize", where),
        "empty_cache": lambda: None,
    }


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0):
        return super().__new__(cls, torch.device(KIND, index_of(device)))


class Event(torch.Event):
    def __new__(cls, enable_timing=False):
        return super().__new__(cls, KIND, enable_timing=enable_timing)


def _cuda_module():
    return {
        "init": lambda: None,
        "_initialized": True,
        "default_generators": tuple(generators),
        "current_device": index_of,
        "set_device": lambda device: torch.accelerator.set_device_index(index_of(device)),
        "device": lambda device: torch.accelerator.device_index(index_of(device)),
        "is_bf16_supported": lambda *_, **__: True,
        "is_current_stream_capturing": lambda: bool(device.capturing),
        "get_device_properties": lambda device=None: types.SimpleNamespace(
            uuid=f"simulated-{index_of(device)}", name="simulated", major=8, minor=0, total_memory=1 << 34
        ),
        "max_memory_allocated": lambda device=None: 0,
        "set_sync_debug_mode": lambda mode: setattr(device, "warn_of_syncs", mode == "warn"),
        "Stream": Stream,
        "Event": Event,
        "current_stream": lambda device=None: torch.accelerator.current_stream(index_of(device)),
        "stream": lambda stream: contextlib.nullcontext(),
        "CUDAGraph": graphs.Graph,
        "graph": graphs.capture,
    }
