"""The user's model, a module or a dict of them, seen as one module with plain keys."""

from __future__ import annotations

import inspect
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from abreast._torch import (
    has_metadata,
    has_own_state_dict,
    is_persistent,
    load_layers,
    metadata,
    own_buffers,
    own_modules,
    set_metadata,
)
from abreast.errors import SetupError
from abreast.optim.gradients import is_dtensor

Modes = Mapping[nn.Module, bool]
"""Whether each layer is in train mode."""


def _inner_name(module: nn.Module) -> str | None:
    """The child that a wrapper stands for. It goes by type, since a real child may be called `module`."""
    if isinstance(module, (nn.DataParallel, nn.parallel.DistributedDataParallel)):
        return "module"
    return "_orig_mod" if "_orig_mod" in own_modules(module) else None


def unwrapped(module: nn.Module) -> nn.Module:
    while name := _inner_name(module):
        module = getattr(module, name)
    return module


class Model:
    def __init__(self, given: Any) -> None:
        self.given = given
        """What the step gets."""
        self._overrides_called = False
        if isinstance(given, nn.Module):
            self.roots = list(given.children()) if isinstance(given, nn.ModuleDict) else [given]
            self.module = unwrapped(given)
        elif isinstance(given, Mapping) and given:
            self.roots = list(given.values())
            self.module = nn.Module()
            for name, root in given.items():
                if not isinstance(root, nn.Module):
                    raise TypeError(f"model[{name!r}] is a {type(root).__name__}. Each must be a torch.nn.Module.")
                if not isinstance(name, str) or not name or "." in name:
                    raise SetupError(f"The model's key {name!r} must be text without a dot. Rename it.")
                own_modules(self.module)[name] = unwrapped(root)
        else:
            raise TypeError(f"The model must be a torch.nn.Module or a dict of them, not a {type(given).__name__}.")

    def plain_key(self, key: str) -> str:
        """A key of `module.state_dict()` without the parts that wrappers add."""
        if "module." not in key and "_orig_mod." not in key:
            return key
        kept = []
        owner: nn.Module | None = self.module
        for part in key.split("."):
            if owner is None or part != _inner_name(owner):
                kept.append(part)
            owner = own_modules(owner).get(part) if owner is not None else None
        return ".".join(kept)

    def parameters(self) -> dict[str, Tensor]:
        return {self.plain_key(name): parameter for name, parameter in self.module.named_parameters()}

    def layers(self) -> list[tuple[str, nn.Module]]:
        """Each with the prefix of its plain keys, which a wrapper shares with what it wraps."""
        return [(self.plain_key(f"{name}." if name else ""), layer) for name, layer in self.module.named_modules()]

    def ties(self) -> dict[str, str]:
        """For each further key of a tied parameter, its first."""
        named = [
            (self.plain_key(key), id(value)) for key, value in self.module.named_parameters(remove_duplicate=False)
        ]
        first: dict[int, str] = {}
        return {key: first[identity] for key, identity in named if first.setdefault(identity, key) != key}

    def weights(self) -> dict[str, Any]:
        return {self.plain_key(key): value for key, value in self.module.state_dict().items()}

    def load_weights(self, weights: Mapping[str, Any], shard: Callable[[Tensor, Tensor], Tensor]) -> None:
        takes = inspect.signature(self.module.state_dict).parameters
        keeps = "keep_vars" in takes or any(each.kind is each.VAR_KEYWORD for each in takes.values())
        live = self.module.state_dict(keep_vars=True) if keeps else self.module.state_dict()
        keys, renamed = {self.plain_key(key): key for key in live}, OrderedDict[str, Any]()
        for key, value in weights.items():
            like = live.get(key := keys.get(key, key))
            renamed[key] = shard(value, like) if isinstance(like, Tensor) and not is_lazy(like) else value
        # An override may return a plain dict, which lacks the layers' format versions and takes no attribute.
        versioned = live if has_metadata(live) else nn.Module.state_dict(self.module, keep_vars=True)
        set_metadata(renamed, metadata(versioned))
        tensors = [value for value in live.values() if type(value) in (Tensor, nn.Parameter)]
        for tensor in tensors:
            if tensor.layout == torch.strided and not tensor.is_nested and 0 in tensor.stride():
                tensor.data = tensor.detach().contiguous()  # an expanded view cannot be written to
        # A teacher that was built in inference mode can be written to only there.
        with torch.inference_mode() if any(tensor.is_inference() for tensor in tensors) else nullcontext():
            complete, own_way = renamed.keys() == live.keys(), self.loads_in_its_own_way()
            if complete and own_way and self._takes_strict():
                self._load_leniently(renamed)
            elif own_way or not (complete and load_layers(self.module, renamed, metadata(versioned))):
                self.module.load_state_dict(renamed)

    def _takes_strict(self) -> bool:
        takes = inspect.signature(self.module.load_state_dict).parameters
        return "strict" in takes or any(each.kind is each.VAR_KEYWORD for each in takes.values())

    def _load_leniently(self, weights: Mapping[str, Any]) -> None:
        """The keys are the model's own. It may save fewer than torch asks for, or more, as quantised layers do."""
        result = self.module.load_state_dict(weights, strict=False)
        if unread := [key for key in getattr(result, "unexpected_keys", ()) if key in weights]:
            now = self.module.state_dict()
            if stale := [key for key in unread if not _equal(now.get(key), weights[key])]:
                raise SetupError(
                    f"The model saves {stale[:5]} in its state_dict but does not load them, and they have changed. "
                    "Register them as buffers, or load them in the layer."
                )

    def loads_in_its_own_way(self) -> bool:
        """Whether saving or loading runs code that is not torch's."""
        return any(map(has_own_state_dict, self.module.modules()))

    def switches_in_its_own_way(self) -> bool:
        return any(map(_has_own_switch, self.module.modules()))

    def omitted(self, weights: Mapping[str, Any]) -> dict[str, Tensor]:
        """The parameters and persistent buffers that an override leaves out of `weights`, or saves rounded."""
        named = self.parameters()
        for prefix, layer in self.layers():
            buffers = own_buffers(layer).items()
            named |= {prefix + key: each for key, each in buffers if each is not None and is_persistent(layer, key)}
        absent = {key: each for key, each in named.items() if getattr(weights.get(key), "dtype", None) != each.dtype}
        renamed = {_address(value) for value in weights.values()} - {0} if absent else ()
        return {key: each for key, each in absent.items() if not is_lazy(each) and _address(each) not in renamed}

    # Train and eval mode. A layer may do work when its mode is set, such as merging an adapter into its weight. So
    # modes are set through the layer's own method, and weights are loaded in the modes in which they were saved.

    def modes(self) -> Modes:
        return {layer: layer.training for layer in self.module.modules()}

    def in_eval_mode(self) -> list[str]:
        """The layers in eval mode, by the prefix of their plain keys."""
        return [name for name, layer in self.layers() if not layer.training]

    def modes_with(self, in_eval_mode: Collection[str]) -> Modes:
        """The modes that a result of `in_eval_mode` stands for."""
        names = set(in_eval_mode)
        return {layer: name not in names for name, layer in self.layers()}

    def set_modes(self, modes: Modes) -> None:
        roots = {self.module, *map(unwrapped, self.roots)}
        for layer, mode in modes.items():  # parents come first, since their methods also set their children
            if layer.training != mode and _has_own_switch(layer):
                layer.eval() if layer in roots and not mode else layer.train(mode)
        for layer, mode in modes.items():
            if layer.training != mode:
                layer.training = mode

    @contextmanager
    def keeping_modes(self) -> Iterator[None]:
        modes = self.modes()
        try:
            yield
        finally:
            self.set_modes(modes)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        with self.keeping_modes():
            for root in [self.module] if isinstance(self.given, nn.Module) else self.roots:
                with _explaining_shards(root):
                    root.eval()
            yield

    def train_if_wholly_in_eval_mode(self) -> bool:
        """Returns whether it was. In a dict of models, one with no trainable parameters stays in eval mode."""
        if any(layer.training for root in self.roots for layer in unwrapped(root).modules()):
            return False
        frozen = [root for root in self.roots if {p.requires_grad for p in root.parameters()} == {False}]
        if len(self.roots) > 1 and frozen:  # a teacher, say
            self.module.training = True
            for root in self.roots:
                if root not in frozen:
                    root.train()
        else:
            self.module.train()
        return True

    def call_train_overrides(self) -> None:
        """The first time, does what `model.train()` would, except that a layer in eval mode stays so."""
        if self._overrides_called:
            return
        self._overrides_called = True
        before, reached = self.modes(), set[nn.Module]()
        for layer, training in before.items():
            if training and layer not in reached and _has_own_switch(layer):
                reached.update(layer.modules())
                with suppress(NotImplementedError):  # a module from torch.export has no modes
                    layer.train(True)
        if reached:
            self.set_modes({layer: mode and before.get(layer, True) for layer, mode in self.modes().items()})

    def frozen_norms_in_train_mode(self, trained: Collection[int]) -> list[str]:
        """The layers that update running statistics although no parameter of theirs has its id in `trained`."""
        found = []

        def visit(prefix: str, layer: nn.Module, frozen: bool) -> None:
            if ids := list(map(id, layer.parameters())):  # a layer with no parameters goes with its parent
                frozen = not any(identity in trained for identity in ids)
            if frozen and layer.training and getattr(layer, "track_running_stats", False):
                found.append(self.plain_key(prefix).rstrip("."))
            for name, child in layer.named_children():
                visit(f"{prefix}{name}.", child, frozen)

        visit("", self.module, False)
        return found


@contextmanager
def _explaining_shards(root: nn.Module) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not any(map(is_dtensor, root.parameters())):
            raise
        raise SetupError(
            f"A layer's `eval()` or `train(False)` could not compute with its sharded weights: {error} If it merges an "
            'adapter, turn that off (in loralib, merge_weights=False), or use strategy="ddp".'
        ) from error


def _address(value: Any) -> int:
    is_plain = type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided
    return value.data_ptr() if is_plain and value.device.type != "xla" else 0


def _equal(one: Any, other: Any) -> bool:
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        return one.shape == other.shape and bool(((one.cpu() == other.cpu()) | (other.cpu() != other.cpu())).all())
    with suppress(Exception):
        return bool(one == other) or type(one).__eq__ is object.__eq__
    return True


def _has_own_switch(layer: nn.Module) -> bool:
    """Whether it overrides `train` or `eval`. A `train` that needs arguments is another method of the same name."""
    if all(getattr(getattr(layer, name), "__func__", None) is getattr(nn.Module, name) for name in ("train", "eval")):
        return False
    try:
        parameters = inspect.signature(layer.train).parameters.values()
    except (TypeError, ValueError):
        return False
    needed = [p.name for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    return needed in ([], ["mode"])
