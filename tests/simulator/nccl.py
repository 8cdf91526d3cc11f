"""A stand-in for NCCL, carried by gloo: it takes only CUDA tensors, and times out and aborts as the real one does."""

import contextlib
import functools
import os
import time
import types
from datetime import timedelta

import torch
import torch.distributed as dist

from tests.simulator import device

DEFAULT_GROUP_OPS = (
    *("allreduce_", "broadcast_", "allgather_", "_allgather_base_", "_reduce_scatter_base_"),
    *("allgather_into_tensor_coalesced_", "reduce_scatter_tensor_coalesced_"),  # DTensor's
)
UNSUPPORTED = (torch.int16, torch.uint16, torch.uint32, torch.uint64)

link_is_cut = False
"""While set, a call moves nothing and never ends. The host goes on until it next waits for the device."""


def _on_host(args):
    for tensor in device.tensors_in(args):
        if not tensor.is_cuda or not tensor.is_contiguous():
            raise ValueError("Tensors must be CUDA and dense")
        if tensor.dtype in UNSUPPORTED:
            raise TypeError(f"Input tensor data type is not supported for NCCL process group: {tensor.dtype}")
    device.shim.drain(device.index_of())  # the other ranks wait for what this device has queued
    return device.map_values(lambda value: device.to_host(value) if isinstance(value, torch.Tensor) else value, args)


def default_group_op(name, *args):
    """A CUDA collective of torch.distributed's default group, carried by that group's CPU back end."""
    twins = _on_host(args)
    device.stand_ins.extend(device.tensors_in(twins) if name == "allreduce_" else ())
    result = getattr(torch.ops.c10d, name).default(*twins)
    work = result[-1] if isinstance(result, tuple) else result
    dist.Work.unbox(work).wait()
    return (args[0], work) if isinstance(result, tuple) else work


class ProcessGroup:
    """ProcessGroupNCCL as abreast uses it. Like the real one, it connects at its first call."""

    Options = types.SimpleNamespace

    def __init__(self, store, rank, size, options):
        self.place, self.gloo = (store, rank, size), None
        self.timeout, self.aborted = 600.0, False

    def _set_default_timeout(self, timeout):
        self.timeout = timeout.total_seconds()

    def abort(self):
        device.contexts.add(device.index_of())
        self.aborted = True

    def _start(self, name, *args):
        if self.aborted:
            raise dist.DistBackendError("NCCL communicator was aborted")
        args = _on_host(args)
        if self.gloo is None:
            options = dist.ProcessGroupGloo._Options()
            options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
            self.gloo = dist.ProcessGroupGloo(*self.place, options)
        return Work(self, None if link_is_cut else getattr(self.gloo, name)(*args))

    allreduce = functools.partialmethod(_start, "allreduce")
    broadcast = functools.partialmethod(_start, "broadcast")
    alltoall_base = functools.partialmethod(_start, "alltoall_base")
    allgather = functools.partialmethod(_start, "allgather")


class Work:
    def __init__(self, group, transfer):
        self.group, self.transfer, self.began = group, transfer, time.monotonic()

    def is_completed(self):
        device.contexts.add(device.index_of())  # asking about an event makes a context on the thread's device
        return self.group.aborted or (self.transfer is not None and self.transfer.is_completed())

    def wait(self):
        if self.transfer is None:
            device.unfinished.append(self)
        else:
            self.block()  # kernels run at once here, so their input must be there

    def block(self):
        """After an abort the host goes on with no error, and the tensors are as they were."""
        while not self.group.aborted and not (self.transfer is not None and self.transfer.is_completed()):
            if time.monotonic() - self.began > self.group.timeout:
                os.abort()  # as torch's NCCL watchdog does
            if self.transfer is None:
                time.sleep(0.01)
            else:
                with contextlib.suppress(RuntimeError):
                    self.transfer.wait(timedelta(seconds=0.01))
        if not self.group.aborted:
            self.transfer.wait()
