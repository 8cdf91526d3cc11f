"""What the adapter does not serve, found before training by looking at the module's methods and their code."""

from __future__ import annotations

import dis
import inspect
from collections.abc import Iterator, Mapping
from types import FunctionType
from typing import Any

from abreast.errors import SetupError
from abreast.lightning.reading import LIBRARIES, Reader, codes_in, names_of, variables_of

PACKAGES = ("lightning.pytorch.core.", "pytorch_lightning.core.", "lightning.fabric.", "lightning_fabric.", "torch.")
SET_MODES = "Set the layers' modes in on_validation_start or on_test_start"
REFUSED_HOOKS = {
    "backward": "Pass the function as `backward=`",
    "optimizer_step": 'Return a warm-up from configure_optimizers, as a scheduler with "interval": "step", and do '
    "other work in on_before_optimizer_step or on_train_batch_end",
    "optimizer_zero_grad": "Remove it: the gradients are set to None before each batch",
    "on_before_zero_grad": "Move its code to on_train_batch_end",
    "on_validation_model_zero_grad": "Remove it",
    "on_validation_model_eval": SET_MODES,
    "on_test_model_eval": SET_MODES,
    "on_predict_model_eval": "Set the layers' modes in on_predict_start",
    "on_validation_model_train": "Remove it: each layer gets its mode back after a validation",
    "on_test_model_train": "Remove it: each layer gets its mode back after a test",
    "configure_sharded_model": 'Rename it to configure_model, and pass strategy="fsdp"',
    "log": "Give your method another name, and call self.log from it",
    "on_exception": "Catch the exception around `fit`",
    **{f"{stage}_epoch_end": f"Lightning 2 calls {name}" for stage, name in (
        ("training", "on_train_epoch_end"), ("validation", "on_validation_epoch_end"), ("test", "on_test_epoch_end"),
    )},
}  # fmt: skip
LIGHTNINGS_ENTRIES = ("state_dict", "optimizer_states", "lr_schedulers", "callbacks")
NO_SKIPPING = (
    "The rest of an epoch cannot be skipped. Shorten the loader, or set self.trainer.should_stop = True to end the run."
)
MANUAL = (
    "{name} sets automatic_optimization = False, which from_lightning does not serve: a step that calls "
    "optimizer.step() itself cannot be cut into pieces. Write one function for each optimizer's loss, and pass them "
    'to abreast.Trainer(module, {{"critic": ..., "generator": ...}}, {{"critic": critic_step, "generator": '
    "generator_step}}), as in examples/gan.py."
)


def is_lightning(value: object, name: str) -> bool:
    """Whether it is an instance of the class `name` of either of Lightning's two packages."""
    packages = ("lightning.pytorch.", "pytorch_lightning.")
    return any(base.__name__ == name and base.__module__.startswith(packages) for base in type(value).__mro__)


def own_classes(owner: object) -> list[type]:
    return [base for base in type(owner).__mro__[:-1] if not base.__module__.startswith(PACKAGES)]


def overrides(owner: object, hook: str) -> bool:
    """Whether the user has written this hook, or has set it on the object."""
    for holder in () if owner is None else (owner, *type(owner).__mro__):
        if hook in vars(holder):
            return callable(getattr(owner, hook)) and (holder is owner or holder in own_classes(owner))
    return False


def _methods(owner: object) -> Iterator[tuple[str, FunctionType]]:
    """The user's methods and properties, but for those that a subclass replaces without calling them."""
    replaced: set[str] = set()
    for base in own_classes(owner):
        for name, member in vars(base).items():
            is_static = isinstance(member, staticmethod)
            function = member.fget if isinstance(member, property) else member.__func__ if is_static else member
            if name not in replaced and isinstance(function, FunctionType) and _has_code(function):
                yield f"{base.__name__}.{name}", function
                if name not in _names(function):
                    replaced.add(name)


def _names(function: FunctionType) -> frozenset[str]:
    return names_of(inspect.unwrap(function).__code__)


def functions_of(owner: object) -> list[FunctionType]:
    """The object's methods, and the functions which those call by a name of their own."""
    methods = [inspect.unwrap(function) for _, function in _methods(owner)]
    called = [each for method in methods for each in variables_of(method).values() if isinstance(each, FunctionType)]
    own = [each for each in called if _has_code(each) and str(each.__module__).partition(".")[0] not in LIBRARIES]
    return list(dict.fromkeys([*methods, *map(inspect.unwrap, own)]))


def names_in(owner: object) -> set[str]:
    """The attributes and globals that those functions name."""
    return {name for function in functions_of(owner) for name in _names(function)}


def _has_code(function: FunctionType) -> bool:
    return hasattr(inspect.unwrap(function), "__code__")


def reads_argument(method: Any, place: int) -> bool:
    """Whether a bound method may look at its positional argument number `place`."""
    function = inspect.unwrap(getattr(method, "__func__", method))
    code, place = getattr(function, "__code__", None), place + 1
    if code is None or not inspect.ismethod(method) or "locals" in code.co_names:
        return True
    if place >= code.co_argcount and not code.co_flags & inspect.CO_VARARGS:
        return False
    name = code.co_varnames[place if place < code.co_argcount else code.co_argcount + code.co_kwonlyargcount]
    used = (each.argval for each in dis.get_instructions(code) if "LOAD_FAST" in each.opname)
    return name in code.co_cellvars or any(name in (each if isinstance(each, tuple) else (each,)) for each in used)


def check(owner: Any, stand_ins: Mapping[str, type]) -> None:
    """Refuses a module or a data module that uses anything which is not served, and names all of it.

    `stand_ins` has the classes that stand in for `self.trainer`, `self.logger` and their parts, by attribute name.
    """
    kind = type(owner).__name__
    if not getattr(owner, "automatic_optimization", True):
        raise SetupError(MANUAL.format(name=kind))
    found = [f"{kind}.{hook}. {remedy}." for hook, remedy in REFUSED_HOOKS.items() if overrides(owner, hook)]
    for hook in ("training_step", "validation_step", "test_step", "predict_step"):
        parameters = inspect.signature(getattr(owner, hook)).parameters.values() if overrides(owner, hook) else ()
        for each in parameters:
            is_old = each.name in ("optimizer_idx", "hiddens") and each.default is each.empty
            if is_old or each.name == "dataloader_iter" or (hook, each.name) == ("training_step", "optimizer_idx"):
                found.append(f"{kind}.{hook} with the argument {each.name}. Take (batch, batch_idx).")
    found += _in_code(owner, stand_ins)
    if found:
        lines = "".join(f"\n- {line}" for line in dict.fromkeys(found))
        raise SetupError(f"from_lightning does not serve these parts of {kind} (see docs/lightning.md):{lines}")


def _in_code(owner: Any, stand_ins: Mapping[str, type]) -> Iterator[str]:
    methods = list(_methods(owner))
    hooks = {name for base in type(owner).__mro__ if base not in own_classes(owner) for name in vars(base)}
    # Any other method is read where it is called, since that call may be guarded.
    called = {name for where, each in methods for name in _names(each) if not where.endswith(f".{name}")} - hooks
    first = [(where, each) for where, each in methods if where.rpartition(".")[2] not in called]
    reader = Reader(owner, methods, stand_ins)
    results = reader.read([(where, each) for where, each in first if not _is_static(owner, where)])
    yield from reader.found
    for where, function in methods:
        if where.endswith(".on_train_batch_start") and -1 in results.get(where, ()):
            yield f"`return -1` in {where}. {NO_SKIPPING}"
        if where.endswith(("on_save_checkpoint", "on_load_checkpoint")):
            constants = [each for code in codes_in(inspect.unwrap(function).__code__) for each in code.co_consts]
            for key in filter(constants.__contains__, LIGHTNINGS_ENTRIES):
                yield f"checkpoint[{key!r}] in {where}. That hook gets a dict for entries of your own only."


def _is_static(owner: object, where: str) -> bool:
    return isinstance(inspect.getattr_static(owner, where.rpartition(".")[2]), staticmethod)
