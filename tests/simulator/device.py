"""The state of the simulated devices, which tests read and set."""

import collections
import ctypes
import os
import sys
import warnings

import torch

from tests.simulator import COUNT, KIND

CPU = torch.device("cpu")
shim = ctypes.CDLL(os.environ["SIMULATOR_SHIM"])
generators = [torch.Generator() for _ in range(COUNT)]

syncs = []
"""Each time that the host waited for a device, as "file:line what"."""
contexts = set()
"""The devices on which real CUDA would have made a context in this process."""
warn_of_syncs = False
fused_kernels_skip = True
"""False gives the MPS kernels of torch before 2.13: Adam's ignore `found_inf`, and SGD's refuse it."""
capturing = None
"""The CUDA graph that is being captured."""
unfinished = []
"""The NCCL calls that the device has not got past."""
stand_ins = collections.deque(maxlen=64)
"""CPU views of device memory that gloo hands back to DistributedDataParallel. A copy from one is no host sync."""

_NOT_THE_CALLER = (os.path.dirname(torch.__file__), os.path.dirname(__file__))


def index_of(device=None):
    index = device if isinstance(device, int) else None if device is None else torch.device(device).index
    return torch.accelerator.current_device_index() if index is None else index


def occupy(seconds):
    """Queues this much work on the current device, and returns at once."""
    shim.occupy(index_of(), ctypes.c_double(seconds))


def sync(what, device=None):
    """The host waits until the device has done all that was queued."""
    if capturing:
        raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing ({what})")
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_NOT_THE_CALLER):
        frame = frame.f_back
    file, line = frame.f_code.co_filename, frame.f_lineno
    syncs.append(f"{file}:{line} {what}")
    if warn_of_syncs:
        warnings.warn_explicit("called a synchronizing CUDA operation", UserWarning, file, line)
    shim.drain(index_of(device))
    while unfinished:
        unfinished.pop().block()


def to_host(tensor):
    """The same bytes as a CPU tensor."""
    return tensor if tensor.is_cpu else torch.ops.simulator.alias.default(tensor, CPU)


def to_device(tensor, device):
    """The same bytes as a tensor on the device."""
    if KIND == "mps" and tensor.dtype in (torch.float64, torch.complex128):
        raise TypeError("Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't support float64.")
    contexts.add(index := index_of(device))
    return torch.ops.simulator.alias.default(tensor, torch.device(KIND, index))


def map_values(function, value):
    """Walks an operator's arguments. It is several times as fast as torch's pytree."""
    if type(value) in (list, tuple):
        return type(value)([map_values(function, item) for item in value])
    return function(value)


def tensors_in(value):
    found = []
    map_values(lambda item: isinstance(item, torch.Tensor) and found.append(item), value)
    return found
