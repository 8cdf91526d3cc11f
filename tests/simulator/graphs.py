"""CUDA graphs: kernels are recorded during capture, have no effect then, and run again on the same memory."""

import contextlib

import torch

from tests.simulator import device


class Graph:
    def __init__(self):
        self.kernels, self.undo = [], []

    @torch.no_grad()
    def replay(self):
        for kernel, first in self.kernels:
            for kept, fresh in zip(device.tensors_in(first), device.tensors_in(kernel()), strict=True):
                if kept is not fresh:
                    kept.copy_(fresh)


@contextlib.contextmanager
def capture(graph, **options):
    device.capturing = graph
    try:
        yield
    finally:
        device.capturing = None
        for tensor, before in reversed(graph.undo):
            tensor.copy_(before)


def launch(kernel, written):
    """Runs a kernel that writes to the CPU tensors `written`."""
    if not (graph := device.capturing):
        return kernel()
    graph.undo += [(tensor, tensor.clone()) for tensor in written if tensor.numel()]
    graph.kernels.append((kernel, result := kernel()))
    return result
