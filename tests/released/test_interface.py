"""Every call that a release accepted is accepted today.

interface.txt has a line for each public name, signature and flag that has been released. Lines are only ever added.
"""

import argparse
import ast
import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import pytest

from abreast.cli import COMMANDS
from tests.test_docs import DOCS, reference

RELEASED = Path(__file__).with_name("interface.txt").read_text(encoding="utf-8").splitlines()


def line_for(name, value):
    try:
        parameters = inspect.signature(value).parameters.values()
    except (TypeError, ValueError):  # an attribute or an exception
        return name
    public = [each.replace(annotation=each.empty) for each in parameters if not each.name.startswith("_")]
    return f"{name}{inspect.Signature(public)}"


def lines_of_class(name, kind, members):
    described = re.findall(r"^ +(\w+): ", kind.__doc__.partition("Attributes:")[2], re.MULTILINE)
    yield from (f"{name}.{attribute}" for attribute in described)
    yield from (line_for(f"{name}.{member}", getattr(kind, member, None)) for member in members)


def lines_of_command(name):
    importlib.import_module(f"abreast.cli.{name}").add_arguments(parser := argparse.ArgumentParser(add_help=False))
    yield f"abreast {name}"
    yield from (f"abreast {name} {flag}" for action in parser._actions for flag in action.option_strings)


@pytest.fixture(scope="module")
def today():
    pages = "".join(page.read_text(encoding="utf-8") for page in DOCS.glob("reference/*.md"))
    lines = [line for name in COMMANDS for line in lines_of_command(name)]
    for name, members in reference().items():
        value = pkgutil.resolve_name(name)
        lines.append(name if f":: {name}()" in pages else line_for(name, value))  # some only abreast constructs
        lines += lines_of_class(name, value, members) if inspect.isclass(value) else []
    return lines


def parameters_in(line):
    """The positional ones in order, and the source of each one's default, which is None if it has none."""
    found = ast.parse(f"def f({line.partition('(')[2] or ')'}: pass").body[0].args
    positional = [*found.posonlyargs, *found.args]
    defaults = [*[None] * (len(positional) - len(found.defaults)), *found.defaults, *found.kw_defaults]
    named = {
        each.arg: default and ast.unparse(default)
        for each, default in zip([*positional, *found.kwonlyargs], defaults, strict=True)
    }
    named |= {stars: "()" for stars, each in (("*", found.vararg), ("**", found.kwarg)) if each}
    return [each.arg for each in positional], named


def accepts(line, released):
    (order, named), (old_order, old_named) = parameters_in(line), parameters_in(released)
    return (
        order[: len(old_order)] == old_order
        and all(name in named and default in (None, named[name]) for name, default in old_named.items())
        and all(default is not None for name, default in named.items() if name not in old_named)
    )


@pytest.mark.parametrize(
    "broken", ["f(b, a=1, *, c=2)", "f(a, b=0, *, c=2)", "f(a, b=1)", "f(a, *, b=1, c=2)", "f(a, b=1, *, c=2, d)", "f"]
)
def test_a_break_would_be_seen(broken):
    assert accepts("f(a=0, b=1, c=2, *, d=3)", "f(a, b=1, *, c=2)")
    assert not accepts(broken, "f(a, b=1, *, c=2)")


def test_every_released_call_is_accepted(today):
    lines = {line.partition("(")[0]: line for line in today}
    now = {released: lines.get(released.partition("(")[0]) for released in RELEASED}
    assert {released: line for released, line in now.items() if not (line and accepts(line, released))} == {}


def test_nothing_becomes_public_unnoticed(today):
    """A new line in interface.txt is for ever, so choose its names with care."""
    assert sorted(set(today) - set(RELEASED)) == []
