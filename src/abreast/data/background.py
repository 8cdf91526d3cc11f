"""Streams that load in a background thread, which would draw from the global generators while abreast reseeds them.

A thread that reads a DataLoader is made to take turns with the training thread. Any other gets a warning if it draws.
"""

from __future__ import annotations

import queue
import threading
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count
from typing import Any

import torch
from torch.utils.data import DataLoader

from abreast import _torch
from abreast.data.checks import is_loader, length_of, reads_stream
from abreast.data.persistent import Renewal
from abreast.data.references import reachable
from abreast.rng import preserved
from abreast.tree import attributes

PATIENCE_SECONDS = 0.25
RACES = (
    "The data loads in a thread of its own, while abreast seeds the global random generators for each batch and step. "
    "If that thread shuffles or augments with them, the result differs from run to run, and several processes may "
    "repeat or miss samples. Leave the thread out, and load ahead with a DataLoader's num_workers."
)
_END = object()


class Turns:
    """One pass over a stream, in which other threads read its DataLoaders only while this one waits for a batch.

    Each such load has a seed of its own, so it does not matter during which wait it happens.
    """

    used = False
    """Whether another thread has come to read a DataLoader."""
    overlaps = False
    """Whether that thread has needed more than one load for a batch, and may now run beside the stream's other code."""

    def __init__(
        self, stream: Any, seed: Callable[..., None], device: torch.device | None, first: int, renewal: Renewal
    ) -> None:
        """`first` is the number of the batch that comes next."""
        self._loaders, self._seed, self._device = _loaders_in(stream), seed, device
        self._renewal, self._passes = renewal, Counter[int]()
        self._changed, self._hooks, self._numbers = threading.Condition(), ExitStack(), count()
        self._free = {threading.main_thread().ident}
        """The threads that do not have to wait."""
        self._first, self._asked, self._visits = first, -1, 0
        self._waiting = self._hooked = self._ended = self._abandoned = False

    def open(self, stream: Any) -> Any:
        """`iter(stream)`. The hooks stay for the first batch: a thread that has just begun may not have met them."""
        try:
            with self._visit():
                return iter(stream)
        except BaseException:
            self.end()
            raise

    def read(self, items: Iterator[Any]) -> Generator[Any, None, None]:
        item = None
        try:
            while not self._loaders and (item := next(items, _END)) is not _END:
                yield item
            while item is not _END:
                self._asked += 1
                with self._visit():
                    item = next(items, _END)
                self._unhook()
                if item is not _END:
                    yield item
        finally:
            self.end(abandoned=item is not _END)

    @contextmanager
    def _visit(self) -> Iterator[None]:
        with self._changed:
            self._free.add(threading.get_ident())
            for loader in () if self._hooked else self._loaders:
                hooks = partial(self._start, loader), partial(self._persist, loader)
                self._hooks.enter_context(_torch.starting_with(loader, *hooks))
            self._waiting, self._hooked, self._visits = True, True, self._visits + 1
            self._changed.notify_all()
        try:
            yield
        finally:
            with self._changed:  # a load holds this lock
                self._waiting = False

    def _unhook(self) -> None:
        """Between two batches the loaders are as the user made them, for whoever copies or pickles them."""
        self._hooks.close()
        self._hooked = False

    def end(self, abandoned: bool = True) -> None:
        """Lets a thread go that waits for its turn."""
        with self._changed:
            self._unhook()
            self._ended, self._abandoned = True, self._abandoned if self._ended else abandoned
            self._changed.notify_all()

    def _start(self, loader: DataLoader[Any], begin: Callable[[], Any]) -> Any:
        number = next(self._numbers)
        inner = self._in_turn(begin, (-1, number), due=-1)
        # A thread over an endless sampler is meant to serve later epochs too.
        ends = reads_stream(loader) or length_of(inner) is not None
        loads, begun_at = count(), max(self._asked, 0)

        def take() -> Any:
            index = next(loads)
            return self._in_turn(partial(next, inner), (self._first + index, number), begun_at + index, ends)

        return _Passing(inner, take)

    def _persist(self, loader: DataLoader[Any], kept: Any, make: Callable[[], Any]) -> Any:
        earlier, place = self._passes[id(loader)], self._loaders.index(loader)
        self._passes[id(loader)] += 1
        return self._renewal.begin(loader, kept, make, place, earlier)

    def _in_turn(self, load: Callable[[], Any], path: tuple[int, int], due: int, ends: bool = False) -> Any:
        """Loads under the seed of `path` once the pass's item `due` is asked for, or earlier if an item needs it.

        `ends`: whether the thread gets no more once the pass is abandoned. It would load during later steps.
        """
        if threading.get_ident() in self._free:
            return load()
        with self._changed:
            self.used = True
            while not self._ended and not (self._waiting and (self.overlaps or due <= self._asked)):
                visit = self._visits if self._waiting else None
                self._changed.wait(PATIENCE_SECONDS)
                self.overlaps |= self._waiting and visit == self._visits
            if not self._ended:
                with preserved(self._device):
                    self._seed(*path)
                    return load()
        if ends and self._abandoned:
            raise StopIteration
        return load()


class _Passing:
    """A DataLoader's iterator, with `take` for its `__next__`."""

    def __init__(self, inner: Any, take: Callable[[], Any]) -> None:
        self.__inner, self.__take = inner, take

    def __iter__(self) -> _Passing:
        return self

    def __next__(self) -> Any:
        return self.__take()

    def __len__(self) -> int:
        return len(self.__inner)

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_Passing__inner"), name)


def _loaders_in(stream: Any) -> list[DataLoader[Any]]:
    """Not those that another's dataset reads, whose thread would wait for a turn within a turn."""
    found = {id(value): value for _, value in reachable(stream) if is_loader(value)}
    datasets = [loader.dataset for loader in found.values()] if len(found) > 1 else []
    inner = {id(value) for _, value in reachable(*datasets, code=False)}
    return [loader for key, loader in found.items() if key not in inner and not hasattr(loader, "state_dict")]


def loading_threads(earlier: list[threading.Thread], *holders: Any) -> list[threading.Thread]:
    """The threads that fill a queue or serve a pool, if the `holders` keep them or they have begun since `earlier`."""
    held = [value for holder in holders for value in (holder, *attributes(holder).values())]
    begun = [thread for thread in threading.enumerate() if thread not in earlier and "pin_memory" not in thread.name]
    return [thread for thread in (*begun, *held) if isinstance(thread, threading.Thread) and _loads(thread)]


def _loads(thread: threading.Thread) -> bool:
    in_pool = thread.name.startswith("ThreadPoolExecutor")
    return in_pool or any(isinstance(value, queue.Queue) for _, value in reachable(thread))
