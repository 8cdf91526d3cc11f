"""The code of the user's modules. Workers import it as the caller read it, and never from a file that may have changed.

Some modules must not be imported again. A worker gets an empty module in their place, and their contents by value.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import importlib.machinery
import importlib.util
import marshal
import os
import sys
import time
import types
import warnings
import zipimport
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import psutil

from abreast.errors import SetupError
from abreast.launcher.serialization.origins import codes_in, is_users, layers, namespace

_libraries: set[str] = {"__main__"}
_sources: dict[str, Source] = {}
_ran_abreast: set[str] = set()


class Source:
    """A module's file as it was at the first call after the module's import."""

    def __init__(self, name: str, module: types.ModuleType) -> None:
        self.name, self.module, self.spec = name, module, vars(module).get("__spec__")
        self.file: str = vars(module)["__file__"]
        self.code: types.CodeType | None = None
        with contextlib.suppress(OSError, SyntaxError, ValueError):
            if os.stat(self.file).st_ctime < _start_of_process():
                self.code = importlib.machinery.SourceFileLoader(name, self.file).get_code(name)
            else:  # Python's cache of compiled files would miss an edit within a second
                with open(self.file, "rb") as file:
                    code = compile(file.read(), self.file, "exec", dont_inherit=True)
                self.code = code if _is_code_of(module, code) else None
        self.codes = codes_in(self.code) if self.code else []
        self.words = {word for code in self.codes for name in code.co_names for word in name.split(".")}

    @functools.cached_property
    def marshalled(self) -> bytes:
        return marshal.dumps(self.code)

    @functools.cached_property
    def imports(self) -> set[str]:
        """The modules that its top level imports."""
        found, package = set(), vars(self.module).get("__package__")
        constants: list[Any] = [None, None]
        for step in dis.get_instructions(self.code) if self.code else ():
            if step.opname == "IMPORT_NAME":
                level, members = constants[-2:]
                with contextlib.suppress(ImportError, TypeError):
                    name = importlib.util.resolve_name("." * (level or 0) + step.argval, package)
                    found |= {name, *(f"{name}.{member}" for member in members or ())}
            elif step.opname != "EXTENDED_ARG":
                constants.append(step.argval)
        return found


@functools.cache
def _start_of_process() -> float:
    return psutil.Process().create_time() - 2  # it is only known to a second or so


def _is_code_of(module: types.ModuleType, code: types.CodeType) -> bool:
    """Whether the module's functions and classes are those that `code` defines, so that its file was not edited."""
    if type(vars(module).get("__loader__")) is not importlib.machinery.SourceFileLoader:
        return True  # an import hook may have rewritten them
    codes, values = codes_in(code), list(vars(module).values())
    for kind in [each for each in values if issubclass(type(each), type) and each.__module__ == module.__name__]:
        values += namespace(kind).values()
    functions = (each for value in values for each in layers(value) if type(each) is types.FunctionType)
    own = [each.__code__ for each in functions if each.__globals__ is vars(module)]
    return all(each in codes for each in own if each.co_filename == code.co_filename)


def users_sources() -> dict[str, Source]:
    """By name, those of the user's modules that are imported now and are written in Python."""
    found = {}
    for name in sys.modules.keys() - _libraries:
        own = namespace(module := sys.modules.get(name))
        if not is_users(name) or not str(own.get("__file__")).endswith(".py"):
            _libraries.add(name)
        elif type(own.get("__loader__")) is zipimport.zipimporter:
            continue
        elif module is not None and own.get("__name__") == name:
            known = _sources.get(name)
            if known is None or known.module is not module or known.spec is not own.get("__spec__"):  # a reload
                known = _sources[name] = Source(name, module)
            found[name] = known
    return found


def note_running_imports() -> None:
    """Notes the modules whose import is what trains. A worker that imported one would train again."""
    for code, scope in _top_levels():
        if (name := scope.get("__name__")) != "__main__" and code.co_filename == scope.get("__file__"):
            _ran_abreast.add(str(name))


def _top_levels() -> Iterator[tuple[types.CodeType, dict[str, Any]]]:
    """The code and globals of the scripts, cells and imports that this thread is running."""
    frame: Any = sys._getframe()  # noqa: SLF001
    while frame := frame.f_back:
        if frame.f_code.co_name == "<module>":
            yield frame.f_code, frame.f_globals


def code_of_script() -> list[types.CodeType]:
    """The script's code, or in a notebook that of the cells that have run."""
    cells = namespace(sys.modules["__main__"]).get("In")
    earlier = map(_compiled, cells) if type(cells) is list and "IPython" in sys.modules else ()
    return [*filter(None, earlier), *(code for code, scope in _top_levels() if scope.get("__name__") == "__main__")]


@functools.lru_cache(maxsize=4096)
def _compiled(cell: str) -> types.CodeType | None:
    with contextlib.suppress(SyntaxError, ValueError), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # they were shown when it ran
        return compile(cell, "<cell>", "exec")
    return None


def not_to_import(sources: dict[str, Source]) -> set[str]:
    """The modules that go by value: those that train on import, were edited, or are off the path, and their users."""
    note_running_imports()
    place = tuple(sys.path), os.getcwd()
    names = {
        name
        for name, source in sources.items()
        if source.code is None or name in _ran_abreast or not _is_found(name.partition(".")[0], source.file, *place)
    }
    added = set(names)
    while added:
        words = {name.rpartition(".")[2] for name in added}
        added = {
            name
            for name, source in sources.items()
            if name.rpartition(".")[0] in added or (source.words & words and source.imports & added)
        } - names
        names |= added
    return names


def can_be_imported(module: types.ModuleType, carrier: Any = None) -> bool:
    """Not if it was loaded from a path off sys.path, nor if the payload's carrier sends it by value."""
    spec, file = vars(module).get("__spec__"), vars(module).get("__file__")
    if carrier and module.__name__ in carrier.by_value:
        return False
    if spec is None and file is None:
        return "." in module.__name__  # extension modules make submodules like that
    if getattr(spec, "_initializing", False):
        return False
    return not isinstance(file, str) or _is_found(module.__name__.partition(".")[0], file, tuple(sys.path), os.getcwd())


@functools.lru_cache(maxsize=4096)
def _is_found(package: str, file: str, path: tuple[str, ...], directory: str) -> bool:
    """Whether importing the package would lead to this file."""
    for finder in sys.meta_path:
        if type(finder).__module__.startswith("_pytest") or not hasattr(finder, "find_spec"):
            continue
        if (spec := finder.find_spec(package, None)) is not None:
            places = spec.submodule_search_locations or [spec.origin or ""]
            real = os.path.realpath(file)
            return not spec.has_location or any(real.startswith(os.path.realpath(place)) for place in places)
    return False


class Program(NamedTuple):
    """For each module its file, its folders if it is a package, and its code unless it goes by value."""

    modules: dict[str, tuple[str, list[str] | None, bytes | None]]
    time: float

    @classmethod
    def of(cls, used: Iterable[str], sources: dict[str, Source], by_value: set[str]) -> Program:
        """It has the modules that are used, and those that they may import."""
        names = [name for name in used if name in sources]
        waiting: dict[str, list[str]] = {}  # the others, by the last part of their names
        for name in sources.keys() - names:
            waiting.setdefault(name.rpartition(".")[2], []).append(name)
        for name in names:
            for word in waiting.keys() & sources[name].words | set(name.split(".")):
                names += waiting.pop(word, ())
        modules = {}
        for name in {*names, *by_value}:
            source = sources[name]
            folders = vars(source.module).get("__path__")
            code = None if name in by_value else source.marshalled
            modules[name] = source.file, None if folders is None else list(folders), code
        return cls(modules, time.time())


class ProgramFinder:
    """A worker's first finder of modules."""

    def __init__(self, program: Program, restarted: bool) -> None:
        self._program, self._restarted = program, restarted
        # Code that is generated during the job lies in folders that are added later.
        self._folders = tuple(os.path.join(os.path.abspath(entry), "") for entry in sys.path)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if name not in self._program.modules:
            if self._restarted:
                self._check_unchanged(name, path)
            return None
        file, folders, code = self._program.modules[name]
        loader = _Loader(name, file, code)
        return importlib.util.spec_from_file_location(name, file, loader=loader, submodule_search_locations=folders)

    def _check_unchanged(self, name: str, path: Any) -> None:
        """Of a module that only the workers import, the caller has no code to give."""
        file = getattr(importlib.machinery.PathFinder.find_spec(name, path), "origin", None) or ""
        if file.endswith(".py") and os.stat(file).st_mtime > self._program.time and file.startswith(self._folders):
            raise SetupError(
                f"{file} was edited during the job, so the restarted workers would run other code. Import {name} in "
                "the script before the call, or resume with the new code."
            )


class _Loader(importlib.machinery.SourceFileLoader):
    def __init__(self, name: str, file: str, code: bytes | None) -> None:
        super().__init__(name, file)
        self._code = code

    def get_code(self, fullname: str) -> types.CodeType:
        return compile("", self.path, "exec") if self._code is None else marshal.loads(self._code)
