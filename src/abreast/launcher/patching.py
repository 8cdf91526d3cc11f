"""Replacing a library's attribute for as long as any thread needs that."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_lock = threading.Lock()
_users: Counter[tuple[Any, str]] = Counter()
_originals: dict[tuple[Any, str], Any] = {}


@contextmanager
def patched(owner: Any, name: str, replace: Callable[[Any], Any]) -> Iterator[None]:
    """`replace` makes the new value from the class's or the module's own, which is None if it has none."""
    key = owner, name
    with _lock:
        if not _users[key]:
            _originals[key] = vars(owner).get(name)
            setattr(owner, name, replace(_originals[key]))
        _users[key] += 1
    try:
        yield
    finally:
        with _lock:
            _users[key] -= 1
            if not _users[key]:
                original = _originals.pop(key)
                delattr(owner, name) if original is None else setattr(owner, name, original)
