"""The releases of torch that are tested, and the private names of torch that the library cannot do without.

A newer release may rename any of them. `require` finds that before training, and importing this module does so for
the names that every strategy needs. Names that have a fallback where they are used are not listed.
"""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Mapping
from typing import Any

import torch

from abreast.errors import SetupError

OLDEST, NEWEST = "2.9", "2.16"

# By part of the library and then by owner: a path to import, or an object in <> that the caller of `require` passes.
NAMES: dict[str, dict[str, list[str]]] = {
    "core": {
        "torch": [
            *("_foreach_add_", "_foreach_copy_", "_foreach_mul_", "_foreach_norm", "_foreach_sub_"),
            *("_fused_adam_", "_fused_adamw_", "_fused_sgd_"),  # optimizer steps that the device can skip
            "_disable_dynamo",  # torch.compiler.disable imports the compiler
            "_has_compatible_shallow_copy_type",  # whether a Parameter can move in place
            *("_C._get_cudnn_allow_tf32", "_C._set_cudnn_allow_tf32"),  # settings that workers take over
            *("Tensor._backward_hooks", "Tensor._post_accumulate_grad_hooks", "UntypedStorage._cdata"),  # pickling
            "Tensor._version",  # noticing a write to a dataset's tensor
            *("Tensor._base", "Tensor._indices", "Tensor._values"),  # views, and sparse tensors without coalescing
        ],
        "torch.nn.modules": ["batchnorm._BatchNorm", "dropout._DropoutNd"],
        "torch.optim.optimizer": [
            *("_global_optimizer_pre_hooks", "_global_optimizer_post_hooks"),  # a fused step must not skip a hook
            "Optimizer._patch_step_function",  # unpickling
        ],
        "torch.utils.data.dataloader": ["_MultiProcessingDataLoaderIter._shutdown_workers"],
        "torch.distributed": [
            "distributed_c10d._get_default_store",  # joining the user's process group
            *("ProcessGroupGloo._Options._devices", "ProcessGroupGloo._Options._timeout"),  # listening on loopback
            "ProcessGroupGloo._allgather_base",
        ],
        "torch._C._distributed_c10d": ["AllgatherOptions", "AllreduceOptions", "AllToAllOptions", "BroadcastOptions"],
        "<Module>": [
            *("_parameters", "_buffers", "_modules"),  # replacing a tensor, and keeping its ties
            *("_forward_pre_hooks", "_forward_pre_hooks_with_kwargs", "_forward_hooks"),  # casts that leave no trace
            *("_call_impl", "_compiled_call_impl"),  # compiling without a wrapper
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
        "torch.distributed.tensor": ["DTensor._local_tensor"],  # to_local is an autograd function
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
