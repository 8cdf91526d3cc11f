"""Reading a module's source for the parts of `self.trainer` and `self.logger` that it uses and that are not served.

Each expression gets the set of values that it may have. A branch is read only if its condition may hold, so code under
`if isinstance(self.logger, WandbLogger)` is not refused. What this misses is refused when it runs.
"""

from __future__ import annotations

import ast
import functools
import inspect
import linecache
import operator
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from abreast.lightning.sourceless import outline

Values = frozenset[Any]
Scope = dict[str, Values]
CONSTANTS = (bool, int, float, str, type(None))
LIBRARIES = ("lightning", "pytorch_lightning", "lightning_fabric", "torch", "abreast")
PARTS = {"self": ("trainer", "logger", "loggers", "hparams"), "trainer": ("strategy", "logger", "loggers")}
COPIES = ("optimizers", "callback_metrics", "logged_metrics")
"""The stand-in makes these lists and dicts for each read, so a change to one would be lost."""
CHANGES = ("append", "clear", "extend", "insert", "pop", "remove", "setdefault", "update")
COMPARISONS = {
    **{ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Is: operator.is_, ast.IsNot: operator.is_not},
    **{ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge},
}
DEEPEST_CALLS = 12


@dataclass(frozen=True)
class Part:
    """The module itself as "self", its "hparams", the list of "loggers", a stand-in's name, or one of COPIES."""

    name: str


class Function(NamedTuple):
    node: Any
    function: Any
    """It supplies the globals. For a nested function it is the outer one."""
    where: str
    bound: tuple[Values, ...] = ()
    outer: tuple[tuple[str, Values], ...] = ()


SELF, NONE, UNKNOWN = frozenset([Part("self")]), frozenset([None]), frozenset([...])
LOOKED = frozenset([Part("looked")])
"""Made from a stand-in's type in some way that is not followed. Neither branch of such a condition is read."""


class Reader:
    """Reads one object's methods. `found` has a line for each use that is not served."""

    def __init__(self, owner: Any, methods: Iterable[tuple[str, FunctionType]], stand_ins: Mapping[str, Any]) -> None:
        self._owner, self._stand_ins = owner, stand_ins
        self._methods = {where.rpartition(".")[2]: (where, function) for where, function in reversed(list(methods))}
        self._stored: dict[str, Values] = defaultdict(frozenset)
        """What the methods assign to the object's attributes."""
        self._results: dict[tuple[Any, ...], Values] = {}
        self._calls: list[tuple[Function, set[Any]]] = []
        """The functions that are being read, each with what it returns."""
        self._catching = 0
        self.found: list[str] = []

    def read(self, methods: list[tuple[str, FunctionType]]) -> dict[str, Values]:
        """Reads these methods and all that they call. Returns what each may return."""
        for _ in range(2):  # a method may use what a later one stores
            self.found, self._results = [], {}
            results = {where: self._run(_defined(function, where, SELF)) for where, function in methods}
        return results

    def _run(self, function: Any, arguments: Iterable[Values] = (), named: Scope | None = None) -> Values:
        if not isinstance(function, Function) or len(self._calls) > DEEPEST_CALLS:
            return UNKNOWN
        parameters = function.node.args
        names = [each.arg for each in (*parameters.posonlyargs, *parameters.args)]
        scope = dict(function.outer) | {each.arg: UNKNOWN for each in ast.walk(parameters) if isinstance(each, ast.arg)}
        scope |= dict(zip(names, (*function.bound, *arguments), strict=False)) | (named or {})
        if (key := (function.node, bool(self._catching), *scope.items())) not in self._results:
            self._results[key], body = UNKNOWN, function.node.body  # for a function that calls itself
            self._calls.append((function, returned := set[Any]()))
            goes_on = self._block(body if isinstance(body, list) else [ast.Return(body)], scope)
            self._calls.pop()
            self._results[key] = frozenset(returned) | (NONE if goes_on else frozenset())
        return self._results[key]

    def _refuse(self, what: str, remedy: str) -> None:
        if not self._catching:
            self.found.append(f"{what} in {self._calls[-1][0].where}. {remedy}")

    # Statements

    def _block(self, statements: list[Any], scope: Scope) -> bool:
        """Returns whether the code after them may be reached."""
        return all(self._statement(each, scope) for each in statements)

    def _statement(self, node: Any, scope: Scope) -> bool:
        if isinstance(node, ast.If):
            truths = _truths(self._value(node.test, scope))
            branches = [(node.body if truth else node.orelse, dict(scope)) for truth in truths]
            reached = [inner for body, inner in branches if self._block(body, inner)]
            scope |= {name: _union(each.get(name, ()) for each in reached) for inner in reached for name in inner}
            return bool(reached) or not (truths or _leaves(node))
        if isinstance(node, ast.Return):
            self._calls[-1][1].update(self._value(node.value, scope) if node.value else NONE)
        elif isinstance(node, ast.FunctionDef):
            scope[node.name] = frozenset([self._nested(node, scope)])
        elif isinstance(node, (ast.Assign, ast.AnnAssign)) and node.value:
            self._assign(node.targets if isinstance(node, ast.Assign) else [node.target], node.value, scope)
        elif isinstance(node, (ast.For, ast.comprehension)):
            self._store(node.target, _items(self._value(node.iter, scope)), scope)
            if isinstance(node, ast.comprehension):
                return all(True in _truths(self._value(each, scope)) for each in node.ifs)
            self._block(node.body, scope)
            self._block(node.orelse, scope)
        else:
            catches = _catches(node)
            for field, child in ast.iter_fields(node):
                children = [each for each in (child if isinstance(child, list) else [child]) if _is_code(each)]
                self._catching += catches and field == "body"
                self._block(children, scope) if field in ("body", "orelse") else self._each(children, scope)
                self._catching -= catches and field == "body"
        return not isinstance(node, (ast.Return, ast.Raise, ast.Continue, ast.Break))

    def _each(self, nodes: Iterable[Any], scope: Scope) -> None:
        for node in nodes:
            self._value(node, scope) if isinstance(node, ast.expr) else self._statement(node, scope)

    def _assign(self, targets: list[Any], value: Any, scope: Scope) -> None:
        if all(isinstance(each, ast.Tuple) and len(each.elts) == len(getattr(value, "elts", ())) for each in targets):
            for place, each in enumerate(value.elts):
                self._assign([target.elts[place] for target in targets], each, scope)
            return
        values = self._value(value, scope)
        for target in targets:
            self._store(target, values, scope)

    def _store(self, target: Any, values: Values, scope: Scope) -> None:
        if isinstance(target, ast.Name):
            scope[target.id] = values
        elif isinstance(target, ast.Attribute):
            self._set(self._value(target.value, scope), target.attr, values)
        elif isinstance(target, ast.Subscript):
            self._change(self._value(target.value, scope))
        else:
            self._each(filter(_is_code, ast.iter_child_nodes(target)), scope)

    def _set(self, holders: Values, name: str, values: Values) -> None:
        for holder in _parts(holders):
            if holder in ("self", "hparams") and not self._calls[0][0].where.endswith(".__init__"):
                self._stored[name] |= values
            elif (served := self._stand_ins.get(holder)) and not served.can_set(name):
                self._refuse(f"An assignment to {served.spelled(name)}", served.READ_ONLY)

    def _change(self, holders: Values) -> None:
        for name in set(_parts(holders)).intersection(COPIES):
            self._refuse(f"A change to self.trainer.{name}", self._stand_ins["trainer"].READ_ONLY)

    # Expressions

    def _value(self, node: Any, scope: Scope, called: bool = False) -> Values:
        values = self._evaluate(node, scope)
        for each in () if called else values:  # a function that is passed on is taken to run
            self._run(each)
        return values

    def _evaluate(self, node: Any, scope: Scope) -> Values:
        if isinstance(getattr(node, "ctx", None), (ast.Store, ast.Del)):
            self._store(node, UNKNOWN, scope)
            return UNKNOWN
        with suppress(ValueError, TypeError):
            return _constant(ast.literal_eval(node))
        if isinstance(node, ast.Name):
            function = self._calls[-1][0].function
            return scope[node.id] if node.id in scope else _outside(variables_of(function).get(node.id))
        if isinstance(node, ast.Attribute):
            return _union(self._attribute(each, node.attr) for each in self._value(node.value, scope))
        if isinstance(node, ast.Call):
            return self._call(node, scope)
        if isinstance(node, ast.Lambda):
            return frozenset([self._nested(node, scope)])
        if isinstance(node, ast.NamedExpr):
            scope[node.target.id] = self._value(node.value, scope)
            return scope[node.target.id]
        if isinstance(node, ast.IfExp):
            truths = _truths(self._value(node.test, scope))
            return _union(self._value(node.body if truth else node.orelse, scope) for truth in truths) or LOOKED
        if isinstance(node, ast.BoolOp):
            return self._either(node, scope)
        if generators := getattr(node, "generators", None):
            if self._block(generators, inner := dict(scope)):
                self._each((each for each in ast.iter_child_nodes(node) if isinstance(each, ast.expr)), inner)
            return UNKNOWN
        inputs = [self._value(each, scope) for each in ast.iter_child_nodes(node) if isinstance(each, ast.expr)]
        if any(each >= LOOKED for each in inputs):
            return LOOKED
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            return frozenset(not truth for truth in _truths(inputs[0]))
        if isinstance(node, ast.Compare) and len(inputs) == 2:
            return frozenset(_compare(node.ops[0], left, right) for left in inputs[0] for right in inputs[1])
        return _items(inputs[0]) if isinstance(node, ast.Subscript) else UNKNOWN

    def _either(self, node: ast.BoolOp, scope: Scope) -> Values:
        ends, found = isinstance(node.op, ast.Or), set[Any]()
        for operand in node.values[:-1]:
            values = self._value(operand, scope)
            found.update(ends if each is ... else each for each in values if ends in _truths(frozenset([each])))
            if (not ends) not in (truths := _truths(values)):
                return frozenset(found) if truths else LOOKED
        return self._value(node.values[-1], scope).union(found)

    def _nested(self, node: Any, scope: Scope) -> Function:
        return self._calls[-1][0]._replace(node=node, bound=(), outer=tuple(scope.items()))

    def _attribute(self, holder: Any, name: str) -> Values:
        if isinstance(holder, ModuleType):
            return _outside(vars(holder).get(name))
        if not isinstance(holder, Part):
            return UNKNOWN
        if name in PARTS.get(holder.name, ()) or (holder.name, name) == ("logger", "experiment"):
            return frozenset([Part(name)])
        if holder.name in ("self", "hparams"):
            return self._own(holder.name, name)
        if name == "__class__" or holder in LOOKED:
            return LOOKED
        if name in CHANGES:
            self._change(frozenset([holder]))
        if (served := self._stand_ins.get(holder.name)) is None:
            return UNKNOWN
        if not served.serves(name):
            self._refuse(served.spelled(name), served.remedy(name))
            return UNKNOWN
        return frozenset([Part(name)]) if name in COPIES else _constant(getattr(served, name))

    def _own(self, holder: str, name: str) -> Values:
        if holder == "self" and name in self._methods:
            where, function = self._methods[name]
            member = inspect.getattr_static(self._owner, name)
            method = _defined(function, where, None if isinstance(member, staticmethod) else SELF)
            return self._run(method) if isinstance(member, property) else frozenset([method])
        own = vars(self._owner) if holder == "self" else self._owner.hparams
        now = _constant(own[name]) if isinstance(own, Mapping) and name in own and name != "training" else frozenset()
        return (now | self._stored[name]) or UNKNOWN

    def _call(self, node: ast.Call, scope: Scope) -> Values:
        functions = self._value(node.func, scope, called=True)
        arguments = [self._value(each, scope) for each in node.args]
        named = {each.arg or "**": self._value(each.value, scope) for each in node.keywords}
        given = _union([*arguments, *named.values()])
        builtin = getattr(node.func, "id", None)
        if builtin in ("getattr", "hasattr", "setattr", "isinstance", "type") and arguments:
            return _union(self._builtin(builtin, each, arguments[1:]) for each in arguments[0])
        if given | functions >= LOOKED:
            return LOOKED
        # A function from elsewhere matters only if it gets the module or one of the stand-ins.
        read = [
            each for each in functions if isinstance(each, Function) and (each.bound or each.outer or _parts(given))
        ]
        return _union(self._run(each, arguments, named) for each in read) or UNKNOWN

    def _builtin(self, builtin: str, holder: Any, rest: list[Values]) -> Values:
        served = self._stand_ins.get(holder.name) if isinstance(holder, Part) else None
        names = [each for each in rest[0] if isinstance(each, str)] if rest and len(rest[0]) == 1 else []
        if builtin == "isinstance" and served:
            return frozenset([False])
        if builtin in ("isinstance", "type") or not names:
            return LOOKED if served and builtin in ("type", "hasattr") else UNKNOWN
        if builtin == "hasattr":
            return frozenset([served.serves(names[0])]) if served else UNKNOWN
        if builtin == "setattr":
            self._set(frozenset([holder]), names[0], rest[-1])
            return NONE
        has_default = served and len(rest) > 1 and not served.serves(names[0])
        return rest[1] if has_default else self._attribute(holder, names[0])


def _union(sets: Iterable[Iterable[Any]]) -> Values:
    return frozenset().union(*sets)


def _parts(values: Values) -> list[str]:
    return [each.name for each in values if isinstance(each, Part)]


def _constant(value: Any) -> Values:
    return frozenset([value]) if isinstance(value, CONSTANTS) else UNKNOWN


def _items(values: Values) -> Values:
    return frozenset([Part("logger")]) if Part("loggers") in values else UNKNOWN


def _truths(values: Values) -> list[bool]:
    unknown = ... in values or any(name in (*COPIES, "hparams") for name in _parts(values))
    return [truth for truth in (True, False) if not values >= LOOKED and (unknown or truth in map(bool, values))]


def _compare(comparison: ast.cmpop, left: Any, right: Any) -> Any:
    if ... not in (left, right) and type(comparison) in COMPARISONS:
        with suppress(TypeError):
            return COMPARISONS[type(comparison)](left, right)
    return ...


def _is_code(node: Any) -> bool:
    return isinstance(node, ast.AST) and not isinstance(node, ast.expr_context)


def _leaves(node: ast.If) -> bool:
    return any(isinstance(each, (ast.Return, ast.Raise, ast.Continue, ast.Break)) for each in ast.walk(node))


def _catches(node: Any) -> bool:
    """Whether this is a `try` or a `with suppress(...)` that catches an AttributeError."""
    caught = [each.type or ast.Name("Exception") for each in getattr(node, "handlers", ())]
    caught += [each.context_expr for each in getattr(node, "items", ()) if "suppress(" in ast.unparse(each)]
    names = {getattr(inner, "id", None) for each in caught for inner in ast.walk(each)}
    return not names.isdisjoint(("AttributeError", "Exception", "BaseException"))


def variables_of(function: FunctionType) -> dict[str, Any]:
    """The globals and closure variables that it names."""
    found = {name: function.__globals__[name] for name in names_of(function.__code__) if name in function.__globals__}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # an empty cell
            found[name] = cell.cell_contents
    return found


def codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from codes_in(inner)


@functools.lru_cache(maxsize=1024)
def names_of(code: CodeType) -> frozenset[str]:
    """Those of the attributes and globals that it uses."""
    return frozenset(name for each in codes_in(code) for name in each.co_names)


def _outside(value: Any) -> Values:
    """A module or a function that the code names."""
    if isinstance(value, ModuleType) and value.__name__.partition(".")[0] not in LIBRARIES:
        return frozenset([value])
    if isinstance(value, FunctionType) and str(value.__module__).partition(".")[0] not in LIBRARIES:
        return frozenset([_defined(value, value.__name__, None)])
    return UNKNOWN


def _defined(function: FunctionType, where: str, first: Values | None) -> Any:
    """The function with its source or its outline, or `...` if it is not written in Python."""
    function = inspect.unwrap(function)
    if (code := getattr(function, "__code__", None)) is None:
        return ...
    source = "".join(linecache.getlines(code.co_filename, function.__globals__))
    nodes = _functions_in(source).get((code.co_name, code.co_firstlineno), [])
    return Function(nodes[0] if len(nodes) == 1 else outline(code), function, where, () if first is None else (first,))


@functools.lru_cache(maxsize=16)
def _functions_in(source: str) -> dict[tuple[str, int], list[Any]]:
    """By their names and first lines."""
    found = defaultdict(list)
    with suppress(SyntaxError):  # the file has been edited since it was imported
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, (ast.FunctionDef, ast.Lambda)):
                first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
                found[getattr(node, "name", "<lambda>"), first].append(node)
    return found
