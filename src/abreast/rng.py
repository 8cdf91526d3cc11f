"""Seeding the global generators from a position in the run, and restoring them afterwards."""

from __future__ import annotations

import ctypes
import random
import struct
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, lru_cache, partial
from hashlib import blake2s
from typing import Any

import numpy as np
import torch
from numpy.random.mtrand import get_bit_generator, set_bit_generator
from torch.quasirandom import SobolEngine

from abreast.registry import generator_backend

# A seed is a hash of the run's seed and a path of numbers. These begin a path; the engine uses 0 to 3.
ORDER, OWN_GENERATOR, LOADING, STREAM, WORKER, RANK, EVALUATION = range(10, 17)

GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)

_MT19937_STATE = struct.Struct("=625I")  # 624 words, and the position among them
_unpack_seeds = struct.Struct("<QQQI4x").unpack


def _seeds(path: tuple[int, ...]) -> tuple[int, ...]:
    # Python, NumPy and torch all run a Mersenne Twister, so each needs a seed of its own.
    return _unpack_seeds(blake2s(b"%d," * len(path) % path).digest())


def derive(seed: int, *path: int) -> int:
    """The 64-bit seed that `seed_all` gives torch's CPU generator for this path."""
    return _seeds((seed, *path))[0]


def seed_all(seed: int, *path: int, device: torch.device | None = None) -> None:
    """Seeds the global generators of torch, Python and NumPy, and that of `device`."""
    for_torch, for_python, _, for_numpy = _seeds((seed, *path))
    torch.default_generator.manual_seed(for_torch)  # torch.manual_seed would visit every kind of device
    random.seed(for_python)
    np.random.seed(for_numpy)  # seeding from an array is ten times slower
    if type(bits := get_bit_generator()) is not np.random.MT19937:
        set_bit_generator(bits)  # forgets a cached Gaussian, which seeding does only for the default kind
    if device is not None and device.type != "cpu":
        seed_device(seed, *path, device=device)


def seed_device(seed: int, *path: int, device: torch.device) -> None:
    """Seeds only an accelerator's generator, which the threads of a process do not share."""
    value = _seeds((seed, *path))[2] >> 1
    if backend := generator_backend(device.type):
        backend.set_rng_state(value, device)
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
    """Restores the global generators, and that of `device`, on exit."""
    restore = save_generators(device)
    try:
        yield
    finally:
        restore()


def save_generators(device: torch.device | None = None) -> Callable[[], None]:
    """Returns a function that restores the global generators, and that of `device`."""
    for_python, for_torch = random.getstate(), torch.default_generator.get_state()
    restore_numpy = _save_numpy()
    restore_device = _save_device(device) if device is not None and device.type != "cpu" else None

    def restore() -> None:
        random.setstate(for_python)
        torch.default_generator.set_state(for_torch)
        restore_numpy()
        if restore_device is not None:
            restore_device()

    return restore


def _save_numpy() -> Callable[[], object]:
    """Returns a function that restores NumPy's global generator.

    `np.random.get_state` copies word by word, and a hand-written Engine loop would call it twice per step: that makes
    a small model's step a third slower. So the default generator's words are read through its `ctypes` interface.
    """
    bits = get_bit_generator()
    if type(bits) is not np.random.MT19937 or not _can_read_mt19937():
        return partial(np.random.set_state, np.random.get_state(legacy=False))
    before = _read_mt19937(bits)
    gaussian = np.random.standard_normal()
    was_cached = _read_mt19937(bits) == before  # Gaussians are made in pairs, and a cached one draws nothing
    key, position = _unpack_mt19937(before)
    state = {"bit_generator": "MT19937", "state": {"key": key, "pos": position}}

    def restore() -> None:
        set_bit_generator(bits)
        np.random.set_state({**state, "has_gauss": int(was_cached), "gauss": gaussian if was_cached else 0.0})

    restore()
    return restore


def _read_mt19937(bits: np.random.BitGenerator) -> bytes:
    return ctypes.string_at(bits.ctypes.state_address, _MT19937_STATE.size)


@lru_cache(maxsize=1)  # most loops leave the state alone between steps
def _unpack_mt19937(state: bytes) -> tuple[tuple[int, ...], int]:
    words = _MT19937_STATE.unpack(state)
    return words[:-1], words[-1]


@cache
def _can_read_mt19937() -> bool:
    """Whether this release of NumPy lays out the state as `_MT19937_STATE` says."""
    bits = np.random.MT19937(0)
    state = bits.state["state"]
    return _unpack_mt19937(_read_mt19937(bits)) == (tuple(state["key"]), state["pos"])


def _save_device(device: torch.device) -> Callable[[], object]:
    module = generator_backend(device.type) or torch.get_device_module(device)
    return partial(module.set_rng_state, module.get_rng_state(device), device)


@contextmanager
def own_generators_seeded(holders: Iterable[object], seed: int, *path: int) -> Iterator[None]:
    """Seeds the generators that these objects keep as attributes, and restores them on exit."""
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


def is_quasi_random(value: Any) -> bool:
    """Whether it is a sequence such as Sobol's, of torch or SciPy. `num_generated` is its place."""
    scipys = getattr(sys.modules.get("scipy.stats.qmc"), "QMCEngine", SobolEngine)
    return issubclass(type(value), (SobolEngine, scipys))


def generator_state(generator: Any) -> Any:
    """Of one of the GENERATORS, with no tensor in it."""
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state(legacy=False)


def set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)
