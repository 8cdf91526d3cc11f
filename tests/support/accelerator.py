"""This machine's accelerator, real or simulated, and the reference helpers in the widest dtype that it has."""

import contextlib
import functools
import warnings

import torch

import abreast
from tests import reference, simulator

ACCELERATOR = torch.device((torch.accelerator.current_accelerator() or torch.device("cuda")).type, 0)
ACCELERATORS = torch.get_device_module(ACCELERATOR).device_count()
DTYPE, TOLERANCE = (torch.float32, 1e-5) if ACCELERATOR.type == "mps" else (torch.float64, 1e-9)

make_loader = functools.partial(reference.make_loader, dtype=DTYPE)
make_model = functools.partial(reference.make_model, dtype=DTYPE)


def assert_same_weights(actual, expected, tolerance=TOLERANCE):
    reference.assert_same_weights(actual, expected, tolerance)


def trainer_on(devices, model, optimizer, step=reference.loss_of, **options):
    devices = [str(devices)] if isinstance(devices, torch.device) else devices
    return abreast.Trainer(model, optimizer, step, devices=devices, **{"progress": False, "seed": 0, **options})


@contextlib.contextmanager
def host_syncs():
    """Yields a function that lists the places where the host has waited for the device since. Real MPS cannot tell."""
    if simulator.DEVICES:
        from tests.simulator.device import syncs

        start = len(syncs)
        yield lambda: syncs[start:]
        return
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield lambda: [f"{w.filename}:{w.lineno}" for w in caught if "called a synchronizing" in str(w.message)]
        finally:
            torch.cuda.set_sync_debug_mode("default")
