"""Optimizers that wrap another and share its groups and state, so a scheduler may hold either."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from abreast._torch import foreach_mul
from abreast.optim.gradients import check_number, parameters_of, total_norm, widened


class Wrapper(Optimizer):
    def __init__(self, optimizer: Optimizer) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(
                f"{type(self).__name__} wraps an optimizer that is already built, such as "
                f"torch.optim.SGD(model.parameters(), lr=0.1), not {optimizer!r}."
            )
        self.optimizer = optimizer

    def __getattr__(self, name: str) -> Any:
        if name in ("param_groups", "state", "defaults") or name.startswith("_optimizer_"):
            return getattr(self.optimizer, name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "step"}  # a scheduler patches `step`

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.optimizer!r})"

    def state_dict(self) -> dict[str, Any]:
        return self.optimizer.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state_dict)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optimizer.add_param_group(param_group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.optimizer.zero_grad(set_to_none)


def layers_of(optimizer: Optimizer) -> list[Optimizer]:
    """An optimizer and those inside it, outermost first."""
    return [optimizer, *layers_of(optimizer.optimizer)] if isinstance(optimizer, Wrapper) else [optimizer]


def is_torchs(optimizer: Optimizer) -> bool:
    """Whether it is one of PyTorch's own optimizers, which keep no reference to a gradient."""
    return type(layers_of(optimizer)[-1]).__module__.startswith("torch.optim.")


class SAM(Wrapper):
    """Sharpness-aware minimisation: `optimizer` gets the gradient at a point `rho` uphill of the weights.

    Args:
        optimizer: The optimizer that makes the step.
        rho: The distance. A parameter group may have its own "sam_rho".
        adaptive: Whether the distance is measured relative to each weight (ASAM).
    """

    def __init__(self, optimizer: Optimizer, rho: float = 0.05, *, adaptive: bool = False) -> None:
        super().__init__(optimizer)
        check_number("rho", rho, zero=True)
        self.rho, self.adaptive = rho, adaptive

    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        if closure is None:
            raise TypeError("SAM.step needs a closure that clears the gradients, computes the loss and calls backward.")
        with torch.enable_grad():
            loss = closure()
            with self.perturbed():
                closure()
        self.optimizer.step()
        return loss

    @contextmanager
    def perturbed(self) -> Iterator[None]:
        """Inside, the weights are moved uphill along the present gradient."""
        moved = [parameter for parameter in parameters_of(self) if parameter.grad is not None]
        originals = [parameter.detach().clone() for parameter in moved]
        try:
            self._climb(moved)
            yield
        finally:
            with torch.no_grad():
                for parameter, original in zip(moved, originals, strict=True):
                    parameter.copy_(original)  # subtracting the move would not give the same bits

    @torch.no_grad()
    def _climb(self, moved: list[Tensor]) -> None:
        if not moved:
            return
        norm = total_norm([total_norm([self._slope(parameter)]) for parameter in moved]) + 1e-12
        for group in self.param_groups:
            reach = group.get("sam_rho", self.rho) / norm
            for parameter in group["params"]:
                if parameter.grad is not None:
                    move = self._slope(parameter) * reach.to(parameter.device)
                    parameter.add_(move * parameter.abs() if self.adaptive else move)

    def _slope(self, parameter: Tensor) -> Tensor:
        assert parameter.grad is not None
        # In fp16, rho over the norm of a small gradient would overflow.
        gradient = widened(parameter.grad.to_dense() if parameter.grad.is_sparse else parameter.grad)
        return gradient * parameter.abs() if self.adaptive else gradient


class DecoupledDecay(Wrapper):
    """Multiplies each weight that has a gradient by 1 - lr * `decay` before `optimizer` steps, as AdamW does.

    Args:
        optimizer: The optimizer that makes the step.
        decay: The weight decay. A parameter group may have its own "decoupled_decay".
    """

    def __init__(self, optimizer: Optimizer, decay: float) -> None:
        super().__init__(optimizer)
        check_number("decay", decay, zero=True)
        if any(isinstance(layer, SAM) for layer in layers_of(optimizer)):
            raise ValueError("SAM must be the outermost wrapper. Write SAM(DecoupledDecay(optimizer, decay)).")
        if any("lr" not in group for group in optimizer.param_groups):
            raise ValueError(f'Decoupled decay follows the learning rate, and {type(optimizer).__name__} has no "lr".')
        self.decay = decay

    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        if closure is None:
            self._shrink()
            return self.optimizer.step()
        loss = self.optimizer.step(closure)  # there are no gradients before it, to tell which weights are in use
        self._shrink()
        return loss

    @torch.no_grad()
    def _shrink(self) -> None:
        for group in self.param_groups:
            used = [parameter for parameter in group["params"] if parameter.grad is not None]
            if used and (decay := group.get("decoupled_decay", self.decay)):
                foreach_mul(used, 1 - group["lr"] * decay)
