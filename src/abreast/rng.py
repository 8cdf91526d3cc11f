"""Seeding the global generators from a position in the run, and putting them back afterwards."""

from __future__ import annotations

import ctypes
import random
import struct
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from hashlib import blake2s
from importlib import import_module

import numpy as np
import torch
from numpy.random.mtrand import get_bit_generator, set_bit_generator

# The first number of a path. The engine uses 0 to 3.
ORDER, OWN_GENERATOR, LOADING, STREAM, WORKER, RANK, EVALUATION = range(10, 17)

_TWISTER_BYTES = 624 * 4 + 4  # its words, and its place among them
_split = struct.Struct("<QQQI4x").unpack


def _words(path: tuple[int, ...]) -> tuple[int, ...]:
    # Python, NumPy and torch all run a Mersenne Twister, so each needs a seed of its own.
    return _split(blake2s(b"%d," * len(path) % path).digest())


def derive(seed: int, *path: int) -> int:
    """The 64-bit seed that `seed_all` gives torch's CPU generator for this path."""
    return _words((seed, *path))[0]


def seed_all(seed: int, *path: int, device: torch.device | None = None) -> None:
    for_torch, for_python, _, for_numpy = _words((seed, *path))
    torch.default_generator.manual_seed(for_torch)  # torch.manual_seed would visit every kind of device
    random.seed(for_python)
    np.random.seed(for_numpy)  # seeding from an array is ten times slower
    if type(bits := get_bit_generator()) is not np.random.MT19937:
        set_bit_generator(bits)  # forgets a cached Gaussian, which seeding does only for the default kind
    if device is not None and device.type != "cpu":
        seed_device(seed, *path, device=device)


def seed_device(seed: int, *path: int, device: torch.device) -> None:
    """Seeds only an accelerator's generator, which the threads of a process do not share."""
    value = _words((seed, *path))[2] >> 1
    if device.type == "xla":
        import_module("torch_xla.core.xla_model").set_rng_state(value, str(device))
    elif device.type == "cuda":
        torch.cuda.init()
        index = torch.cuda.current_device() if device.index is None else device.index
        torch.cuda.default_generators[index].manual_seed(value)
    elif device.type == "mps":
        torch.mps.manual_seed(value)
    elif device.type != "cpu":
        with torch.accelerator.device_index(device.index):
            torch.get_device_module(device).manual_seed(value)


@contextmanager
def preserved(device: torch.device | None = None) -> Iterator[None]:
    """Leaves the global generators as they were found."""
    for_python, for_torch = random.getstate(), torch.default_generator.get_state()
    restore_numpy = _save_numpy()
    restore_device = _save_device(device) if device is not None and device.type != "cpu" else None
    try:
        yield
    finally:
        random.setstate(for_python)
        torch.default_generator.set_state(for_torch)
        restore_numpy()
        if restore_device is not None:
            restore_device()


def _save_numpy() -> Callable[[], object]:
    """NumPy's get_state and set_state copy word by word, which takes half as long as a small model's step."""
    bits = get_bit_generator()
    if type(bits) is np.random.MT19937:
        address = bits.ctypes.state_address
        words = ctypes.string_at(address, _TWISTER_BYTES)
        gaussian = np.random.standard_normal()
        was_cached = ctypes.string_at(address, _TWISTER_BYTES) == words  # Gaussians are made in pairs

        def restore() -> None:
            set_bit_generator(bits)  # this also forgets a cached Gaussian
            ctypes.memmove(bits.ctypes.state_address, words, _TWISTER_BYTES)
            if was_cached:
                np.random.set_state({**bits.state, "has_gauss": 1, "gauss": gaussian})

        restore()
        return restore
    return partial(np.random.set_state, np.random.get_state(legacy=False))


def _save_device(device: torch.device) -> Callable[[], object]:
    if device.type == "xla":
        xla = import_module("torch_xla.core.xla_model")
        return partial(xla.set_rng_state, xla.get_rng_state(str(device)), str(device))
    module = torch.get_device_module(device)
    return partial(module.set_rng_state, module.get_rng_state(device), device)


@contextmanager
def own_generators_seeded(holders: Iterable[object], seed: int, *path: int) -> Iterator[None]:
    """Seeds the generators that these objects keep as attributes, and puts them back afterwards."""
    values = {id(value): value for holder in holders for value in getattr(holder, "__dict__", {}).values()}
    kinds = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
    found = [v for v in values.values() if isinstance(v, kinds) and not isinstance(v, random.SystemRandom)]
    with ExitStack() as undo:
        for number, generator in enumerate(found):
            value = derive(seed, *path, number)
            if isinstance(generator, torch.Generator):
                undo.callback(generator.set_state, generator.get_state())
                generator.manual_seed(value)
            elif isinstance(generator, random.Random):
                undo.callback(generator.setstate, generator.getstate())
                generator.seed(value)
            elif isinstance(generator, np.random.RandomState):
                undo.callback(generator.set_state, generator.get_state(legacy=False))
                generator.seed(value >> 32)
            else:
                bits = generator.bit_generator
                undo.callback(setattr, bits, "state", bits.state)
                bits.state = type(bits)(value).state
        yield
