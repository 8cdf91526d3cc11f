"""What functools' decorators keep for a function of the user's: a cache's entries, and a dispatch table."""

from __future__ import annotations

import functools
import gc
import types
from typing import Any, NamedTuple

from abreast.launcher.serialization.origins import has_users_code, namespace

MOST_ENTRIES = 128
"""A larger cache holds results that can be computed again, and no object that the script has changed."""
_CACHE = type(functools.cache(int))


class Kept(NamedTuple):
    """`entries` are (arguments, keywords, result) for a cache, and (class, function) for a dispatch table."""

    wrapper: Any
    entries: list[tuple[Any, ...]]

    def restore(self) -> None:
        if type(self.wrapper) is _CACHE:
            self.wrapper.cache_clear()
            for entry in self.entries:
                _put(self.wrapper, *entry)
        else:
            for entry in self.entries:
                self.wrapper.register(*entry)


def kept_by(wrapper: Any) -> Kept | None:
    own = namespace(wrapper)
    if type(own.get("__wrapped__")) is not types.FunctionType or not has_users_code(own["__wrapped__"]):
        return None
    if type(wrapper) is _CACHE and not wrapper.cache_parameters()["typed"]:
        return _entries_of(wrapper) if wrapper.cache_info().currsize <= MOST_ENTRIES else None
    if (
        type(wrapper) is types.FunctionType
        and type(own.get("registry")) is types.MappingProxyType
        and "dispatch" in own
    ):
        return Kept(wrapper, [entry for entry in own["registry"].items() if entry[0] is not object])
    return None


def _entries_of(cache: Any) -> Kept:
    """A cache lists its keys to no one but the collector. Its table is the last dict but its attributes."""
    tables = [each for each in gc.get_referents(cache) if type(each) is dict and each is not vars(cache)]
    entries = []
    for key in list(tables[-1]):
        items = key if type(key) is tuple else (key,)
        mark = next((at for at, item in enumerate(items) if type(item) is object), len(items))  # keywords follow it
        arguments, keywords = items[:mark], dict(zip(items[mark + 1 :: 2], items[mark + 2 :: 2], strict=False))
        if all(type(name) is str for name in keywords) and len(items) - mark in (0, 1 + 2 * len(keywords)):
            entries.append((arguments, keywords, cache(*arguments, **keywords)))
    return Kept(cache, entries)


def _put(cache: Any, arguments: tuple[Any, ...], keywords: dict[str, Any], result: Any) -> None:
    """A cache takes only what its function returns, so for one call that function is made to return `result`."""

    def stand_in(*_: Any, _abreast_result: Any, **__: Any) -> Any:
        return _abreast_result

    function = cache.__wrapped__
    code, defaults = function.__code__, function.__kwdefaults__
    try:
        function.__code__ = stand_in.__code__.replace(co_freevars=code.co_freevars)
        function.__kwdefaults__ = {"_abreast_result": result}
        cache(*arguments, **keywords)
    finally:
        function.__code__, function.__kwdefaults__ = code, defaults
