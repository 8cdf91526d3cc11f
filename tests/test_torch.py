"""A torch that lacks a private name is refused before training. The names are removed from the real torch."""

import importlib
import re
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import abreast
from abreast import _torch
from abreast.errors import SetupError
from tests.reference import assert_same_weights, loss_of, make_loader, make_model, make_sgd, plain_loop
from tests.support.processes import run

FSDP2 = "torch.distributed.fsdp._fully_shard"


def fit(model, strategy, step=loss_of):
    abreast.Trainer(model, make_sgd(model), step, devices="cpu", strategy=strategy, progress=False).fit(make_loader())


def assert_refusal(message, name):
    for words in (name, f"torch {torch.__version__} does not have", f"torch 2.9 to {_torch.NEWEST}", "pip install"):
        assert words in message


def assert_refused_before_training(strategy, name):
    model, expected = make_model(), make_model()
    with pytest.raises(SetupError, match='use the strategy "ddp"') as caught:
        fit(model, strategy, lambda *_: pytest.fail("a step ran"))
    assert_refusal(str(caught.value), name)
    assert [type(layer) for layer in model.modules()] == [type(layer) for layer in expected.modules()]
    fit(model, "ddp")  # the remedy works, on the same model
    plain_loop(expected, make_sgd(expected), make_loader())
    assert_same_weights(model, expected)


def test_every_name_in_the_table_exists():
    from torch.distributed.fsdp import fully_shard

    fit(make_model(), "torch-ddp")  # makes the default process group
    mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (1,))
    objects = {
        "<Module>": nn.Linear(2, 2),
        "<Optimizer>": make_sgd(make_model()),
        "<DistributedDataParallel>": DistributedDataParallel(make_model()),
        "<FSDPState>": fully_shard(make_model(), mesh=mesh)._get_fsdp_state(),
    }
    for owners in _torch.NAMES.values():
        for owner, names in owners.items():
            found = objects[owner] if owner in objects else importlib.import_module(owner)
            for name in names:
                eval(
                    "found." + re.sub(r"\.(\d+)", r"[\1]", re.sub(r"\(\)\.(\w+)", r"()['\1']", name)), {"found": found}
                )


def test_the_table_has_the_private_names_that_the_source_takes_from_torch():
    listed = {
        word
        for owners in _torch.NAMES.values()
        for owner, names in owners.items()
        for word in re.findall(r"\w+", " ".join([owner, *names]))
    }
    source = "\n".join(path.read_text(encoding="utf-8") for path in Path(abreast.__file__).parent.rglob("*.py"))
    uses = re.findall(r"^\s*from torch\b(?:\S* import .*)|\b(?:torch|nn|dist)\.[\w.]+", source, re.MULTILINE)
    used = {word for use in uses for word in re.findall(r"\b_[a-zA-Z]\w*", use)}
    assert "_fused_sgd_" in used
    assert used - listed == {"_dynamo", "_functorch", "_inductor"}  # only looked up in sys.modules


def test_the_oldest_release_is_the_one_that_the_package_requires():
    assert f'"torch>={_torch.OLDEST}"' in (Path(__file__).parents[1] / "pyproject.toml").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("strategy", "module", "path"),
    [
        ("torch-ddp", "torch.nn.parallel", "DistributedDataParallel._build_params_for_reducer"),
        ("fsdp", "torch.distributed.fsdp", "FSDPModule._get_fsdp_state"),
    ],
)
def test_a_missing_function_or_class_is_refused(strategy, module, path, monkeypatch):
    owner, _, name = path.rpartition(".")
    found = importlib.import_module(module)
    monkeypatch.delattr(getattr(found, owner) if owner else found, name)
    assert_refused_before_training(strategy, name)


def test_a_missing_module_is_refused(monkeypatch):
    importlib.import_module("torch.distributed.fsdp")
    monkeypatch.setitem(sys.modules, "torch.distributed._composable_state", None)
    assert_refused_before_training("fsdp", "torch.distributed._composable_state._module_state_mapping")


@pytest.mark.parametrize(
    ("strategy", "module", "kind", "name"),
    [
        ("torch-ddp", "torch.nn.parallel", "DistributedDataParallel", "require_forward_param_sync"),
        ("fsdp", f"{FSDP2}._fsdp_state", "FSDPStateContext", "post_backward_final_callback_queued"),
    ],
)
def test_a_missing_attribute_that_would_be_set_in_vain_is_refused(strategy, module, kind, name, monkeypatch):
    kind = getattr(importlib.import_module(module), kind)
    init = kind.__init__

    def init_without(self, *args, **kwargs):
        init(self, *args, **kwargs)
        delattr(self, name)

    monkeypatch.setattr(kind, "__init__", init_without)
    assert_refused_before_training(strategy, name)


@pytest.mark.parametrize("statement", ["abreast.Trainer", "abreast.Engine", "from abreast.strategies import FSDP"])
def test_names_that_are_read_on_import_are_refused_on_import(statement):
    code = f"""
import sys, torch, abreast
del torch._disable_dynamo, torch._C._get_cudnn_allow_tf32, torch.nn.modules.batchnorm._BatchNorm
del sys.modules["torch.optim.optimizer"]._global_optimizer_pre_hooks
try:
    {statement}
except abreast.errors.SetupError as error:
    print(error)
"""
    message = run([sys.executable, "-c", code]).stdout
    for name in ("torch._disable_dynamo", "_get_cudnn_allow_tf32", "_BatchNorm", "_global_optimizer_pre_hooks"):
        assert_refusal(message, name)


def test_the_check_imports_neither_the_compiler_nor_fsdp():
    code = "import sys, abreast; abreast.Trainer; print(*sys.modules)"
    modules = set(run([sys.executable, "-c", code]).stdout.split())
    assert modules & {"abreast._torch", "torch._dynamo", "torch.distributed.fsdp"} == {"abreast._torch"}
