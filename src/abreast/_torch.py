"""The releases of torch that are tested, and the private names of torch that the library cannot do without.

A newer release may rename any of them. `require` finds that before training, and importing this module does so for
the names that every strategy needs. Names that have a fallback where they are used are not listed.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, nn

from abreast.errors import SetupError

OLDEST, NEWEST = "2.9", "2.16"
_optimizers = importlib.import_module("torch.optim.optimizer")

# By part of the library and then by owner: a path to import, or an object in <> that the caller of `require` passes.
NAMES: dict[str, dict[str, list[str]]] = {
    "core": {
        "torch": [
            *("_foreach_add_", "_foreach_copy_", "_foreach_mul_", "_foreach_norm", "_foreach_sub_"),
            *("_fused_adam_", "_fused_adamw_", "_fused_sgd_"),
            "overrides._get_current_function_mode",  # leaving a mode while the model runs
            "_disable_dynamo",  # torch.compiler.disable imports the compiler
            "_has_compatible_shallow_copy_type",  # whether a Parameter can move in place
            *("_C._get_cudnn_allow_tf32", "_C._set_cudnn_allow_tf32"),  # settings that workers take over
            *("Tensor._backward_hooks", "Tensor._post_accumulate_grad_hooks"),  # pickling
            *("autograd.graph.Node._input_metadata", "_C._autograd.SavedTensor"),  # reading a loss's graph
            "autograd.function.InplaceFunction._backward_cls._forward_cls",  # whose function a node runs
            "utils._config_module.ConfigModule._get_dict",  # the compiler's options, which workers take over
            "Tensor._make_subclass",  # unpickling a subclass of Parameter
            "_C._storage_Use_Count",  # whether a gradient's memory is anyone else's
            "Tensor._version",  # noticing a write to a dataset's tensor
            *("Tensor._base", "Tensor._indices", "Tensor._values"),  # views, and sparse tensors without coalescing
        ],
        "torch.nn.modules": ["batchnorm._BatchNorm", "dropout._DropoutNd"],
        "torch.optim.optimizer": [
            *("_global_optimizer_pre_hooks", "_global_optimizer_post_hooks"),  # a fused step must not skip a hook
            "Optimizer._patch_step_function",  # unpickling
        ],
        "torch.utils._python_dispatch": ["TorchDispatchMode"],  # replacing random numbers in `verify`
        "torch.utils.data.dataloader": [
            *("_BaseDataLoaderIter", "_MultiProcessingDataLoaderIter._shutdown_workers"),
            *("DataLoader._get_iterator", "_MultiProcessingDataLoaderIter._reset"),  # a loader that a thread reads
        ],
        "torch.distributed": [
            "distributed_c10d._get_default_store",  # joining the user's process group
            "distributed_c10d._world.pg_map",  # the user's groups, to see whether their calls make progress
            *("ProcessGroupGloo._Options._devices", "ProcessGroupGloo._Options._timeout"),  # listening on loopback
        ],
        "<Module>": [
            *("_parameters", "_buffers", "_modules"),  # replacing a tensor, and keeping its ties
            *("_forward_pre_hooks", "_forward_pre_hooks_with_kwargs", "_forward_hooks"),  # casts that leave no trace
            *("_call_impl", "_compiled_call_impl"),  # compiling without a wrapper
            "_non_persistent_buffers_set",  # telling a cache from state
            "_load_from_state_dict",  # loading in linear time
        ],
        "<Optimizer>": ["_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"],
    },
    "torch-ddp": {
        # Which parameters the reducer holds, and how many it was built with.
        "torch.nn.parallel": [
            "DistributedDataParallel._build_params_for_reducer",
            "DistributedDataParallel._get_ddp_logging_data",
        ],
        "<DistributedDataParallel>": [
            "_get_ddp_logging_data().num_parameter_tensors",
            *("require_backward_grad_sync", "require_forward_param_sync"),  # exchanging gradients, but never buffers
            *("_delay_all_reduce_params", "mixed_precision", "process_group", "static_graph"),  # the user's options
        ],
    },
    "fsdp": {
        "torch.distributed._composable_state": ["_module_state_mapping"],  # undoing fully_shard
        "torch.distributed.fsdp": ["FSDPModule._get_fsdp_state"],
        "torch.distributed.tensor": [
            "DTensor._local_tensor",  # to_local is an autograd function
            "DTensor._spec",  # changing a shard's dtype in place
        ],
        "<FSDPState>": ["_state_ctx.post_backward_final_callback_queued"],  # choosing when a backward pass is over
    },
}


def require(part: str, **objects: object) -> None:
    """Raises SetupError if torch lacks a name of `part`: one that can be imported, or else one of the `objects`."""
    owners = {f"<{name}>": value for name, value in objects.items()}
    missing = [
        f"{owner.strip('<>')}.{name}".replace(".__class__", "")
        for owner, names in NAMES[part].items()
        if (owner in owners if owners else not owner.startswith("<"))
        for name in names
        if not _has(owners.get(owner, owner), name)
    ]
    if missing:
        subject, other = ("abreast", "") if part == "core" else (f'The strategy "{part}"', ', use the strategy "ddp",')
        raise SetupError(
            f"{subject} needs {', '.join(missing)}, which torch {torch.__version__} does not have. This release of "
            f"abreast works with torch {OLDEST} to {NEWEST}. Install one of those "
            f"(pip install 'torch=={NEWEST}.*'){other} or upgrade abreast."
        )


def _has(owner: Any, path: str) -> bool:
    """Each part of `path` is an attribute, a call, a key or an index."""
    try:
        found: Any = importlib.import_module(owner) if isinstance(owner, str) else owner
        for name in path.split("."):
            if name.endswith("()"):
                found = getattr(found, name.removesuffix("()"))()
            elif name.isdecimal():
                found = found[int(name)]
            else:
                found = found[name] if isinstance(found, Mapping) else getattr(found, name)
    except (ImportError, AttributeError, LookupError):
        return False
    return True


def casting_optimizer_state() -> contextlib.AbstractContextManager[object]:
    """Has `Optimizer.load_state_dict` cast state to its parameter's dtype. torch 2.16 warns that it will stop."""
    return getattr(torch.optim, "preserve_state_dtype_on_load", contextlib.nullcontext)(False)


class _EmptyOptimizer(torch.optim.Optimizer):
    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """torch's own method imports the compiler."""


require("core")
require("core", Module=torch.nn.Module(), Optimizer=_EmptyOptimizer([{}], {}))

# Kernels that take a list of tensors, and so spare a launch for each.
foreach_copy, foreach_mul, foreach_norm = torch._foreach_copy_, torch._foreach_mul_, torch._foreach_norm
foreach_add, foreach_sub = torch._foreach_add_, torch._foreach_sub_
# The optimizers' kernels. optim/fused.py says why it calls them itself.
fused_adam, fused_adamw, fused_sgd = torch._fused_adam_, torch._fused_adamw_, torch._fused_sgd_
# The common bases of these layers.
BatchNorm = nn.modules.batchnorm._BatchNorm
Dropout = nn.modules.dropout._DropoutNd
can_assign_data = torch._has_compatible_shallow_copy_type
disable_compiler = torch._disable_dynamo


class _ScriptTable(MutableMapping[str, Any]):
    """A TorchScript module's parameters or buffers, which torch keeps in something less than a mapping."""

    def __init__(self, table: Any) -> None:
        self._table = table

    def __getitem__(self, name: str) -> Any:
        return self._table[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self._table[name] = value

    def __delitem__(self, name: str) -> None:
        del self._table[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._table.keys())

    def __len__(self) -> int:
        return len(self._table)


def own_parameters(module: nn.Module) -> MutableMapping[str, Any]:
    """The live dict, with ties and None, which `named_parameters` leaves out."""
    return table if isinstance(table := module._parameters, dict) else _ScriptTable(table)


def own_buffers(module: nn.Module) -> MutableMapping[str, Any]:
    """The live dict. Writing to it replaces a buffer, with none of the cost and hooks of `setattr`."""
    return table if isinstance(table := module._buffers, dict) else _ScriptTable(table)


def is_persistent(module: nn.Module, name: str) -> bool:
    """Whether a buffer is in the `state_dict`, without making one."""
    return name not in module._non_persistent_buffers_set


def own_modules(module: nn.Module) -> dict[str, Any]:
    """The live dict. It takes any name, where `add_module` refuses those of attributes, such as "train"."""
    return module._modules


def sparse_values(tensor: Tensor) -> Tensor:
    """The values of a sparse tensor, outside autograd and with no need to coalesce it."""
    return tensor._values()


def local_tensor(tensor: Any) -> Tensor:
    """A DTensor's shard. `to_local` is an autograd function, and slower."""
    return tensor._local_tensor


def assign_dtensor(parameter: Any, value: Any) -> None:
    """`parameter.data = value`, which alone would leave the old shard in a DTensor."""
    parameter.data = value
    parameter._local_tensor, parameter._spec = value._local_tensor, value._spec


def release_weak_references(module: nn.Module) -> None:
    """Those of recurrent layers to their weights, which keep `swap_tensors` from moving them to meta or XLA."""
    for layer in module.modules():
        if isinstance(layer, nn.RNNBase):
            layer._flat_weight_refs = [None] * len(layer._flat_weight_refs)


def sparse_indices(tensor: Tensor) -> Tensor:
    """The indices that go with `sparse_values`."""
    return tensor._indices()


def version(tensor: Tensor) -> int:
    """A count of the writes to the tensor."""
    return tensor._version


def gradient_hooks(tensor: Tensor) -> tuple[list[Any], list[Any]]:
    """The hooks that run before and after its gradient is accumulated. They have no getter."""
    before, after = tensor._backward_hooks or {}, tensor._post_accumulate_grad_hooks or {}
    return list(before.values()), list(after.values())


def gradient_hook_tables(tensor: Tensor) -> tuple[dict[int, Any], dict[int, Any]]:
    """The live dicts behind `gradient_hooks`, in which a hook can be replaced without losing its place."""
    return tensor._backward_hooks or {}, tensor._post_accumulate_grad_hooks or {}


def output_shape(node: Any, index: int) -> tuple[int, ...]:
    """The shape of a result of the operation that an autograd node stands for."""
    return tuple(node._input_metadata[index].shape)


def saved(node: Any, name: str) -> Any:
    """What an autograd node saved under `name`. None if a hook packed it, since unpacking may recompute a layer."""
    try:
        raw = getattr(node, f"_raw_saved_{name}", None)
        if raw is None:
            return getattr(node, f"_saved_{name}", None)
        if not hasattr(torch._C._autograd.SavedTensor, "unpack_hook"):  # torch 2.9 cannot tell
            with torch.autograd.graph.disable_saved_tensors_hooks("A recomputation needs these, and so never starts."):
                return getattr(node, "saved_tensors" if name == "tensors" else f"_saved_{name}", None)
        if isinstance(raw, tuple):  # a list of tensors, which is all that a custom Function has
            return tuple(each.data for each in raw if each is not None and each.unpack_hook is None)
        return getattr(node, f"_saved_{name}", None) if raw.unpack_hook is None else None
    except RuntimeError:  # or it has been freed or overwritten, which the backward pass reports
        return None


def saved_tensors(node: Any) -> list[Tensor]:
    """All the tensors that `saved` gives for a node."""
    values = [saved(node, name.removeprefix("_raw_saved_")) for name in dir(node) if name.startswith("_raw_saved_")]
    flat = [each for value in values for each in (value if isinstance(value, tuple) else [value])]
    return [each for each in flat if isinstance(each, Tensor)]


def is_custom_node(node: Any) -> bool:
    """Whether an autograd node runs a function that is neither one of torch's operators nor this library's."""
    function = getattr(node, "_forward_cls", None)
    return not function.__module__.startswith("abreast.") if function else type(node).__name__ == "CppFunction"


def is_or_wraps_compiled(layer: nn.Module) -> bool:
    return is_compiled(layer) or "_orig_mod" in own_modules(layer)


def innermost_function_mode() -> object:
    """The TorchFunctionMode that was entered last. Only that one can be left."""
    return torch.overrides._get_current_function_mode()


def has_compiled() -> bool:
    """Whether torch.compile has traced anything in this process."""
    module = sys.modules.get("torch._dynamo.convert_frame")
    return module is not None and bool(getattr(module, "FRAME_COUNTER", True))


def storage_users(storage: torch.UntypedStorage) -> int:
    """How many tensors use the storage. Nothing public says whether memory may be overwritten unseen."""
    return torch._C._storage_Use_Count(storage._cdata) - 1


def untyped_storage(storage: Any) -> torch.UntypedStorage:
    """The bytes of a TypedStorage. The public `untyped` warns."""
    return storage._untyped_storage


def metadata(state_dict: Any) -> Any:
    """The layers' format versions, which a module's `state_dict` keeps in an attribute."""
    return state_dict._metadata


def set_metadata(state_dict: Any, versions: Any) -> None:
    state_dict._metadata = versions


def has_metadata(state_dict: Any) -> bool:
    return hasattr(state_dict, "_metadata")


def has_own_state_dict(module: nn.Module) -> bool:
    """Whether this layer saves or loads through a method or a hook that is not torch's."""
    names = ("state_dict", "load_state_dict", "_save_to_state_dict", "_load_from_state_dict", "set_extra_state")
    if any(name in vars(module) or not getattr(type(module), name).__module__.startswith("torch.") for name in names):
        return True
    return bool(module._state_dict_hooks or module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks)


def load_layers(module: nn.Module, weights: Mapping[str, Any], versions: Mapping[str, Any], prefix: str = "") -> bool:
    """`load_state_dict` without its last hooks. Returns False, perhaps halfway, where that would raise.

    torch's own searches all of a layer's keys for each child, which takes half a minute for 5,000 layers in a list.
    """
    faults: list[str] = []
    module._load_from_state_dict(weights, prefix, versions.get(prefix[:-1], {}), True, faults, faults, faults)
    by_child: dict[str, dict[str, Any]] = {}
    for key, value in weights.items():
        by_child.setdefault(key[len(prefix) :].partition(".")[0], {})[key] = value
    children = ((name, child) for name, child in module._modules.items() if child is not None)
    return not faults and all(
        load_layers(child, by_child.get(name, {}), versions, f"{prefix}{name}.") for name, child in children
    )


def shut_down_workers(iterator: Any) -> None:
    """Ends a DataLoader's workers now. Otherwise they live as long as any traceback that refers to the iterator."""
    iterator._shutdown_workers()


def is_loader_iterator(value: Any) -> bool:
    """The classes of a DataLoader's iterators have no public name."""
    return isinstance(value, torch.utils.data.dataloader._BaseDataLoaderIter)


def has_workers(value: Any) -> bool:
    """Whether this is the iterator of a DataLoader with workers."""
    return isinstance(value, torch.utils.data.dataloader._MultiProcessingDataLoaderIter)


def restart(iterator: Any, loader: Any, running: Iterable[Any], message: object) -> None:
    """Begins the next pass of persistent workers. Those of the iterators in `running` unpickle `message` first.

    Nothing public reaches them between two passes. The message travels as a seed that only DataPipes use.
    """
    for each in running:
        each._shared_seed = message
    iterator._reset(loader)


@contextlib.contextmanager
def starting_with(
    loader: Any, start: Callable[[Callable[[], Any]], Any], persist: Callable[[Any, Callable[[], Any]], Any]
) -> Iterator[None]:
    """Inside, a pass over this DataLoader is `start(begin)`, where `begin()` gives the loader's own iterator.

    With persistent workers that is `persist(kept, make)`, where `kept` is the last one and `make()` gives a new one.
    A subclass calls `super().__iter__()`, and no public name lies between that and the iterator.
    """
    own = vars(loader)
    persists = bool(loader.persistent_workers and loader.num_workers)
    kept = own.get("_iterator") if persists else None

    def make() -> Any:
        hook = own.pop("_get_iterator", None)  # spawned workers may be sent the loader
        try:
            return loader._get_iterator()
        finally:
            own.update({"_get_iterator": hook} if hook else {})

    def begin() -> Any:
        nonlocal kept
        if not persists:
            return make()
        kept = persist(kept, make)
        return kept

    if "_get_iterator" in own:  # an outer pass has it already
        yield
        return
    own.update({"_get_iterator": functools.partial(start, begin)}, **({"_iterator": None} if persists else {}))
    try:
        yield
    finally:
        own.pop("_get_iterator", None)
        own.update({"_iterator": kept} if persists else {})


def loader_workers(iterator: Any) -> list[Any]:
    """The processes behind a DataLoader's iterator, to tell whether one of them has died."""
    return list(getattr(iterator, "_workers", ()))


def is_compiled(module: nn.Module) -> bool:
    return module._compiled_call_impl is not None


def compiled_call(module: nn.Module, options: dict[str, Any]) -> Callable[..., Any]:
    """What `module.compile` installs, which has no public way to be undone."""
    if not type(module).forward.__module__.startswith("torch."):
        return torch.compile(module._call_impl, **options)

    def call(*args: Any, **kwargs: Any) -> Any:  # the compiler never starts in torch's own code, such as Sequential's
        return module._call_impl(*args, **kwargs)

    return torch.compile(call, **options)


def set_compiled_call(module: nn.Module, call: Callable[..., Any] | None) -> None:
    module._compiled_call_impl = call


@contextlib.contextmanager
def forward_hooks(
    before: Iterable[nn.Module], pre_hook: Callable[..., Any], after: Iterable[nn.Module], hook: Callable[..., Any]
) -> Iterator[None]:
    """Hooks under a fixed key. Registering gives a new one each time, and torch 2.9 then compiles the model again."""
    entries: list[tuple[Any, Any]] = [(module._forward_hooks, hook) for module in after]
    for module in before:
        entries += [(module._forward_pre_hooks, pre_hook), (module._forward_pre_hooks_with_kwargs, True)]
    for hooks, value in entries:
        hooks[-1] = value
    try:
        yield
    finally:
        for hooks, _ in entries:
            hooks.pop(-1, None)


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """Whether anything but a scheduler watches `optimizer.step`."""
    patch = vars(optimizer).get("step")
    return bool(
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _optimizers._global_optimizer_pre_hooks
        or _optimizers._global_optimizer_post_hooks
        or (patch is not None and not hasattr(patch, "_wrapped_by_lr_sched"))
        or _is_patched(type(optimizer).step)
    )


@functools.lru_cache(maxsize=16)
def _is_patched(step: Any) -> bool:
    """Whether a class's `step`, or one that it wraps, is not torch's own."""
    if not getattr(step, "__globals__", {}).get("__name__", "").startswith("torch."):
        return True
    return hasattr(step, "__wrapped__") and _is_patched(step.__wrapped__)


def install_step_hooks(optimizer: torch.optim.Optimizer) -> None:
    """Has `step` call the optimizer's hooks, as `__init__` does and unpickling a subclass may not."""
    optimizer._patch_step_function()


def mark_stepped(optimizer: Any) -> None:
    """Schedulers learn of a step by patching `optimizer.step`, which wrappers and fused kernels pass by."""
    optimizer._opt_called = True


def global_hooks() -> dict[str, Any]:
    """The hooks that run for every module or optimizer, which have no getter, and the id that the next hook gets."""
    tables = {
        f"{module.__name__}.{name}": value
        for module in (nn.modules.module, _optimizers)
        for name, value in vars(module).items()
        if name.startswith("_global_")
    }
    # A class's `step` calls the hooks once an instance has been made. A subclass's `super().step()` then repeats them.
    kinds = {name: kind for name, kind in vars(torch.optim).items() if isinstance(kind, type)}
    hooked = [name for name, kind in kinds.items() if hasattr(vars(kind).get("step"), "hooked")]
    return {**tables, "next id": torch.utils.hooks.RemovableHandle.next_id, "hooked steps": hooked}


def set_global_hooks(hooks: dict[str, Any]) -> None:
    handles = torch.utils.hooks.RemovableHandle  # a new hook must not take the id of one that came with the model
    handles.next_id = max(handles.next_id, hooks.pop("next id"))
    for name in hooks.pop("hooked steps"):
        install_step_hooks(object.__new__(getattr(torch.optim, name)))
    for path, value in hooks.items():
        module, _, name = path.rpartition(".")
        if isinstance(table := getattr(sys.modules[module], name), dict):  # other modules have imported it
            table.clear()
            table.update(value)
        else:
            setattr(sys.modules[module], name, value)


def compiler_options() -> dict[str, dict[str, Any]]:
    """By imported config module of the compiler, the plain options that differ from their defaults."""
    names = ("torch._dynamo.config", "torch._inductor.config", "torch._functorch.config")
    changed = {name: sys.modules[name]._get_dict(skip_default=True) for name in names if name in sys.modules}
    return {
        name: {key: value for key, value in options.items() if isinstance(value, (int, float, str, type(None)))}
        for name, options in changed.items()
    }


def make_subclass(kind: Any, data: Tensor, requires_grad: bool) -> Tensor:
    """A leaf of that class, without its constructor. `as_subclass` would give a view."""
    return Tensor._make_subclass(kind, data, requires_grad)


def reduced_parameters(wrapper: Any) -> tuple[list[Tensor], int]:
    """The trainable parameters of a DistributedDataParallel, and how many there were when it was made."""
    return wrapper._build_params_for_reducer()[0], wrapper._get_ddp_logging_data()["num_parameter_tensors"]


def delays_all_reduce(wrapper: Any) -> bool:
    return bool(wrapper._delay_all_reduce_params)


def gloo_options(address: str, timeout: timedelta) -> Any:
    """The only way to choose the address at which one gloo group listens."""
    gloo: Any = torch.distributed.ProcessGroupGloo
    options = gloo._Options()
    options._devices, options._timeout = [gloo.create_device(hostname=address)], timeout
    return options


def default_store() -> torch.distributed.Store:
    """The store of the default process group."""
    return torch.distributed.distributed_c10d._get_default_store()


# FSDP2


def fsdp_state(module: Any) -> Any:
    """FSDP2's state for a module that was passed to `fully_shard`."""
    return module._get_fsdp_state()


def defer_fsdp_final_callback(root: torch.nn.Module, defer: bool) -> None:
    """While `defer` is set, a backward pass does not queue FSDP2's final callback, which reshards every module.

    FSDP2 runs that callback when the first backward call ends, which may be one inside the step or inside a reentrant
    checkpoint. No public setting prevents it: `set_is_last_backward(False)` only skips the wait for the reductions.
    """
    fsdp_state(root)._state_ctx.post_backward_final_callback_queued = defer


def unregister_fsdp_module(module: torch.nn.Module) -> None:
    """Lets `fully_shard` accept the module again. It has no inverse, and refuses a module that it has seen."""
    from torch.distributed._composable_state import _module_state_mapping

    _module_state_mapping.pop(module, None)


def is_view(tensor: torch.Tensor) -> bool:
    """Whether autograd treats the tensor as a view, on which FSDP2's hook does not survive an in-place operation."""
    return tensor._base is not None


def remove_gradient_hooks(tensor: Tensor) -> None:
    """Only the handles that registering returned can do this in public."""
    for hooks in (tensor._backward_hooks, tensor._post_accumulate_grad_hooks):
        if hooks:
            hooks.clear()


def intercepting_operators(handle: Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]) -> Any:
    """A context in which `handle(operator, args, kwargs)` runs in place of each of torch's operators."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Intercepting(TorchDispatchMode):
        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            return handle(func, args, kwargs or {})

    return Intercepting()


def raw_collectives_issued() -> int:
    """A count that grows with each collective of torch.distributed. It tells a loop of calls from one long wait."""
    total = 0
    with contextlib.suppress(AttributeError, RuntimeError):
        groups: list[Any] = list(torch.distributed.distributed_c10d._world.pg_map)
        for group in groups:
            with contextlib.suppress(RuntimeError):  # not every back end counts
                total += group._get_sequence_number_for_group()
    return total


def argument_names(operator: Any) -> list[str]:
    return [argument.name for argument in operator._schema.arguments]


def sparse_rows(node: Any) -> Tensor | None:
    """The rows to which an embedding's autograd node gives a sparse gradient. Only running it would show them."""
    if not (type(node).__name__.startswith("Embedding") and getattr(node, "_saved_sparse", False)):
        return None
    rows, padding = node._saved_indices.flatten(), node._saved_padding_idx
    return rows[rows != padding] if padding < 2**63 else rows  # torch keeps -1, for none, as an unsigned number
