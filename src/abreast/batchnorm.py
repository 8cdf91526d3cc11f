"""BatchNorm with the statistics of all ranks' pieces, on any device and transport."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any, SupportsIndex, TypeVar

import torch
from torch import Tensor, nn

from abreast._torch import BatchNorm
from abreast.comm import World, current
from abreast.comm.dispatch import disable_compile

M = TypeVar("M", bound="nn.Module | Mapping[Any, nn.Module]")


def sync_batchnorm(model: M) -> M:
    """Makes every BatchNorm layer use the statistics of all ranks' pieces.

    The layers change in place and keep their parameters, hooks and `state_dict` keys, so an existing optimizer still
    works. On one process they behave as the plain layers.

    Args:
        model: A module, or a dict of modules.

    Returns:
        `model` itself.

    Raises:
        TypeError: If a BatchNorm subclass has a `forward` that does not call `super().forward`.
    """
    roots: dict[Any, Any] = dict(model) if isinstance(model, Mapping) else {"": model}
    layers = []
    for prefix, root in roots.items():
        if not isinstance(root, nn.Module):
            raise TypeError(f"sync_batchnorm takes an nn.Module or a dict of them, not a {type(root).__name__}.")
        for name, layer in root.named_modules(prefix=str(prefix)):
            if isinstance(layer, BatchNorm) and not isinstance(layer, _Synced):
                _check_forward(name, layer)
                layers.append(layer)
    for layer in dict.fromkeys(layers):
        layer.__class__ = _synced(type(layer))  # type: ignore[arg-type]
    return model


def _check_forward(name: str, layer: BatchNorm) -> None:
    for kind in type(layer).__mro__:
        if kind in (BatchNorm, nn.SyncBatchNorm):
            return
        code = getattr(vars(kind).get("forward"), "__code__", None)
        if code and not {"super", "forward"} <= set(code.co_names):
            raise TypeError(
                f"sync_batchnorm cannot convert {name or 'the model'!r}: {kind.__name__}.forward does its own "
                "normalising. Let it call super().forward(x), or use a plain BatchNorm layer."
            )


@functools.cache
def _synced(plain: Any) -> type[BatchNorm]:
    # _Synced follows the layer's class in the MRO, so that a subclass's `super().forward` reaches it.
    bases = (_Synced, plain) if plain is nn.SyncBatchNorm else (plain, _Synced)
    attributes: dict[str, Any] = {"_plain": plain, "__module__": __name__}
    if later := getattr(plain, "cls_to_become", None):  # a lazy layer changes its class when first used
        attributes["cls_to_become"] = _synced(later)
    return type(f"Synced{plain.__name__}", bases, attributes)


def _blank(plain: Any) -> BatchNorm:
    """An uninitialised layer, for unpickling. Pickled models refer to this function by name."""
    return object.__new__(_synced(plain))


class _Synced(BatchNorm):
    _plain: type[BatchNorm]

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return _blank, (self._plain,), self.__getstate__()  # pickle cannot find the class by name

    def forward(self, input: Tensor) -> Tensor:
        world = current()
        if world is None or not (self.training or self.running_mean is None):
            return BatchNorm.forward(self, input)
        if world.member.tape is not None:
            world.member.tape.normalised = True
        if world.size == 1:
            return BatchNorm.forward(self, input)
        self._check_input_dim(input)
        x = input.to(torch.promote_types(input.dtype, torch.float32))
        dims, shape = [0, *range(2, x.dim())], [1, -1] + [1] * (x.dim() - 2)
        count = x.shape[0] * x.shape[2:].numel()
        # Centring on this piece's own mean avoids cancellation when that mean is far from 0.
        pivot = x.detach().sum(dims) / max(count, 1)
        centred = x - pivot.view(shape)
        drift = centred.sum(dims) / max(count, 1)
        variance = centred.square().sum(dims) / max(count, 1) - drift.square()
        mine = torch.stack([torch.full_like(pivot, count), pivot + drift, variance])
        mean, variance = self._global_statistics(world, mine, count)

        scale = torch.rsqrt(variance + self.eps)
        scale = scale if self.weight is None else scale * self.weight
        shift = (pivot - mean) * scale
        shift = shift if self.bias is None else shift + self.bias
        return torch.addcmul(shift.view(shape), centred, scale.view(shape)).to(input.dtype)

    @disable_compile
    def _global_statistics(self, world: World, mine: Tensor, count: int) -> tuple[Tensor, Tensor]:
        counts, means, variances = world.all_gather(mine, stack=True).unbind(1)
        counts = counts.detach()
        total = counts.sum(0)
        if count <= 1 and total[0] == 1:  # the host sync happens only for a piece of at most one value
            raise ValueError(
                "Expected more than 1 value per channel when training, but the whole batch has 1. "
                "Pass drop_last=True to the DataLoader."
            )
        shares = counts / total.clamp(min=1)
        mean = (shares * means).sum(0)
        variance = (shares * (variances + (means - mean).square())).sum(0)
        if self.training and self.track_running_stats:
            self._update_running_statistics(
                mean.detach(), variance.detach() * total / (total - 1).clamp(min=1), total > 0
            )
        return mean, variance

    def _update_running_statistics(self, mean: Tensor, variance: Tensor, seen: Tensor) -> None:
        steps: Any = 1 if self.num_batches_tracked is None else self.num_batches_tracked.add_(1)
        rate = seen.to(mean.dtype) / steps if self.momentum is None else seen.to(mean.dtype) * self.momentum
        for running, value in ((self.running_mean, mean), (self.running_var, variance)):
            if running is not None:
                running.data.copy_(torch.lerp(running.to(value.dtype), value, rate))  # like torch, bump no version
