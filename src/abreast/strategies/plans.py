"""From `FSDP(plan=...)`, or a transformers model's own plan, to a parallel style for each layer."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

from abreast.errors import SetupError
from abreast.hugging_face import base_layers, is_from, pretrained_models
from abreast.model import Model
from abreast.patterns import name_matches
from abreast.strategies.meta import slots_of

WHOLE, FEATURES = Replicate(), Shard(-1)
NAMED_STYLES: dict[str, Any] = {
    "colwise": ColwiseParallel(),
    "rowwise": RowwiseParallel(),
    "colwise_gather_output": ColwiseParallel(output_layouts=WHOLE),
    "rowwise_split_input": RowwiseParallel(input_layouts=WHOLE),
    "embedding_rowwise": RowwiseParallel(input_layouts=WHOLE),
    "embedding_colwise": ColwiseParallel(output_layouts=WHOLE),
    "replicated_with_grad_allreduce": None,  # tensor_parallel.Divided does that for every weight that needs it
}


class Planned(NamedTuple):
    name: str
    style: Any

    @property
    def takes_divided(self) -> bool:
        return self.style.input_layouts == (FEATURES,)

    @property
    def gives_divided(self) -> bool:
        return self.style.output_layouts == (FEATURES,)


def resolve(model: Model, plan: Mapping[str, Any] | None, size: int) -> dict[nn.Module, Planned]:
    """Raises SetupError unless the plan can give the result of one device on `size` ranks."""
    layers: dict[nn.Module, Planned] = {}
    for layer, planned in _matched(model, _own_plan(model) if plan is None else plan, strict=plan is not None):
        for inner, part in _through_adapters(layer, planned):
            # Leaving a layer whole is always right, if whole tensors go in and come out.
            optional = plan is None and not (part.takes_divided or part.gives_divided)
            if not (problem := _problem(inner, part, size)):
                layers[inner] = part
            elif not optional:
                raise SetupError(f"The plan cannot divide {part.name!r} among {size} ranks: {problem}")
    _settle_ties(model, layers, strict=plan is not None)
    _check_heads(model, layers, size)
    if not layers:
        raise SetupError(f"The plan divides no layer, so tensor={size} would only repeat work. Name some in `plan`.")
    loose = [each.name for each in layers.values() if each.gives_divided]
    if loose and not any(each.takes_divided for each in layers.values()):
        raise SetupError(
            f"The plan leaves the output of {loose[0]!r} divided, and no layer takes it so. Give the next layer "
            "RowwiseParallel(), or this one ColwiseParallel(output_layouts=Replicate())."
        )
    return layers


def _own_plan(model: Model) -> dict[str, Any]:
    found = pretrained_models(model.module)
    plan = {prefix + key: way for layer, prefix in found for key, way in (getattr(layer, "tp_plan", {}) or {}).items()}
    if not plan:
        raise SetupError(
            "FSDP(tensor=...) needs a `plan`, since the model has none of its own. Give one such as "
            '{"blocks.*.up": ColwiseParallel(), "blocks.*.down": RowwiseParallel()}.'
        )
    return plan


def _matched(model: Model, plan: Mapping[str, Any], strict: bool) -> Iterator[tuple[nn.Module, Planned]]:
    """A layer may be named as it was before peft wrapped it."""
    named: dict[str, nn.Module] = {}
    for prefix, layer in (*((prefix, layer) for layer, prefix in base_layers(model.module)), *model.layers()):
        named.setdefault(prefix[:-1], layer)
    weights = [f"{name}.{key}" for name, layer in named.items() for key, _ in layer.named_parameters(recurse=False)]
    for pattern, way in plan.items():
        found = [name for name in named if name_matches(pattern, name)]
        if found or strict or any(name_matches(pattern, name) for name in weights):
            style = _style(pattern, way)
            if not found:
                linear = [name for name, layer in named.items() if isinstance(layer, nn.Linear)]
                raise SetupError(f"The plan names {pattern!r}, which matches no submodule. Some are {linear[:8]}.")
            yield from ((named[name], Planned(name, style)) for name in found if style is not None)


def _style(pattern: str, way: Any) -> Any:
    if isinstance(way, str) and way in NAMED_STYLES:
        return NAMED_STYLES[way]
    if type(way) not in (ColwiseParallel, RowwiseParallel):
        shown = repr(way) if isinstance(way, str) else getattr(way, "__name__", None) or f"{type(way).__name__}(...)"
        raise SetupError(
            f"The plan gives {pattern!r} the style {shown}, which abreast cannot keep exact. Pass a `plan` without it. "
            f"The known styles are ColwiseParallel(...), RowwiseParallel(...) and transformers' {list(NAMED_STYLES)}."
        )
    if not {*way.input_layouts, *way.output_layouts} <= {WHOLE, FEATURES}:
        raise SetupError(
            f"The plan gives {pattern!r} the style {way!r}. Its layouts must be Replicate() or Shard(-1): dividing "
            "along another axis, as sequence parallelism does, needs lengths that divide evenly."
        )
    return way


def _through_adapters(layer: Any, planned: Planned) -> Iterator[tuple[nn.Module, Planned]]:
    """Where peft has wrapped the layer, the side of a LoRA adapter that meets divided features is divided too."""
    if not is_from("peft", layer):
        yield layer, planned
        return
    sides = [side for side, used in (("lora_A", planned.takes_divided), ("lora_B", planned.gives_divided)) if used]
    is_lora = type(layer).__module__ == "peft.tuners.lora.layer" and not getattr(layer, "lora_variant", None)
    if is_lora and (not sides or isinstance(layer.base_layer, nn.Linear)) and len(sides) < 2:
        yield layer.base_layer, planned
        yield from ((part, planned) for side in sides for part in getattr(layer, side).values())
    else:
        yield layer, planned


def _problem(layer: nn.Module, planned: Planned, size: int) -> str | None:
    if is_from("peft", layer):
        return "of peft's adapters only LoRA without DoRA can be divided. Pass a `plan` without that part of the model."
    if not isinstance(layer, (nn.Linear, nn.Embedding)) or any(layer.children()) or list(layer.buffers()):
        return f"it is a {type(layer).__name__}, and only plain Linear and Embedding layers can be. Leave it out."
    if isinstance(layer, nn.Embedding):
        if planned.takes_divided:
            return "an Embedding gets all tokens. Give its style input_layouts=Replicate()."
        if layer.sparse or layer.max_norm is not None or layer.scale_grad_by_freq:
            return "it has sparse, max_norm or scale_grad_by_freq. Leave it out."
    outputs, inputs = layer.weight.shape if isinstance(layer, nn.Linear) else reversed(layer.weight.shape)
    for features, divided in ((inputs, planned.takes_divided), (outputs, planned.gives_divided)):
        if divided and features % size:
            return f"its {features} features do not divide evenly. Choose a `tensor` that divides {features}."
    if layer.weight.shape[_axis(layer, planned)] < size:
        return "some would get no part of it. Leave it out."
    return None


def _axis(layer: nn.Module, planned: Planned) -> int:
    """Along which the layer's weight is divided."""
    return int(isinstance(planned.style, RowwiseParallel) == isinstance(layer, nn.Linear))


def _settle_ties(model: Model, layers: dict[nn.Module, Planned], strict: bool) -> None:
    """One tensor can be divided in only one way."""

    def way(layer: nn.Module, tensor: Tensor) -> object:
        return (
            (tensor.ndim == 1 and type(layers[layer].style), _axis(layer, layers[layer])) if layer in layers else None
        )

    for tensor, slots in slots_of(model.module).items():
        if len({way(layer, tensor) for layer, _ in slots}) == 1:
            continue
        planned = [layers.pop(layer) for layer, _ in slots if layer in layers]
        if strict or any(each.takes_divided or each.gives_divided for each in planned):
            owners = [prefix[:-1] for prefix, layer in model.layers() if any(layer is owner for owner, _ in slots)]
            raise SetupError(
                f"The layers {owners} share a weight, which the plan does not divide alike in all of them. Name all or "
                "none. For tied embeddings, give the Embedding RowwiseParallel(input_layouts=Replicate()) and the "
                "head ColwiseParallel(output_layouts=Replicate())."
            )


def _check_heads(model: Model, layers: Mapping[nn.Module, Planned], size: int) -> None:
    for parent in model.module.modules():
        if isinstance(width := vars(parent).get("head_dim"), int):
            for child in parent.children():
                layer: Any = getattr(child, "base_layer", child)
                if layer in layers and layers[layer].gives_divided and not layer.weight.shape[0] % width:
                    heads = layer.weight.shape[0] // width
                    if heads % size:
                        raise SetupError(
                            f"The plan cannot divide the {heads} attention head(s) of {layers[layer].name!r} among "
                            f"{size} ranks. Choose a `tensor` that divides {heads}, or a `plan` without the attention."
                        )
