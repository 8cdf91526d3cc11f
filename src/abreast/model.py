"""The user's model, a module or a dict of them, seen as one module with plain keys."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from abreast._torch import metadata, own_modules, set_metadata
from abreast.errors import SetupError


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
        live = self.module.state_dict(keep_vars=True)
        keys, renamed = {self.plain_key(key): key for key in live}, type(live)()
        for key, value in weights.items():
            like = live.get(key := keys.get(key, key))
            renamed[key] = shard(value, like) if isinstance(like, Tensor) and not is_lazy(like) else value
        set_metadata(renamed, metadata(live))
        self.module.load_state_dict(renamed)

    def train_if_wholly_in_eval_mode(self) -> None:
        if not any(layer.training for root in self.roots for layer in unwrapped(root).modules()):
            self.module.train()
            for root in self.roots if len(self.roots) > 1 else ():
                if {parameter.requires_grad for parameter in root.parameters()} == {False}:
                    root.eval()  # a frozen teacher, say

    def modes(self) -> list[bool]:
        return [layer.training for layer in self.module.modules()]

    def set_modes(self, modes: list[bool]) -> None:
        # `train` runs first, because some layers do work in it, such as unmerging an adapter.
        if modes != self.modes():
            self.module.train(modes[0])
            for layer, mode in zip(self.module.modules(), modes, strict=False):
                layer.training = mode

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        modes = self.modes()
        self.module.eval()
        try:
            yield
        finally:
            self.set_modes(modes)
