"""A worker computes what the caller would. The oracle is the same function, called in this process."""

import collections
import contextlib
import functools
import importlib
import importlib.util
import os
import signal
import sys
import textwrap
import threading
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors import safe_open
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

import abreast
from abreast.callbacks import Callback
from abreast.errors import AbreastWarning, SetupError
from abreast.launcher import serialization
from tests.reference import assert_same_weights, loss_of, make_loader, make_model, make_sgd, plain_loop
from tests.support.accelerator import ACCELERATOR

X = torch.linspace(-1, 1, 4)


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes a module of the user's, and imports it unless told not to."""
    monkeypatch.syspath_prepend(tmp_path)

    def write(name, text, load=True):
        path = tmp_path / f"{name.replace('.', '/')}.py"
        path.parent.mkdir(exist_ok=True)
        path.write_text(textwrap.dedent(text))
        importlib.invalidate_caches()
        return importlib.import_module(name.removesuffix(".__init__")) if load else path

    yield write
    for name, module in list(sys.modules.items()):
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


def on_two(fn, *args):
    return abreast.launch(fn, *args, devices=["cpu"] * 2, timeout=60)


def agreed(fn, *args):
    first, second = on_two(fn, *args)
    assert first == second == fn(*args)
    return first


SETTINGS = """
    import argparse, logging, sqlite3, threading
    RATE, ARGS, SIZES, DYNAMIC = 1, None, [1], "first"
    OPTIONS = argparse.Namespace(depth=1)
    REGISTRY = {}
    UNSET = object()
    LOCK, LOG, DATABASE = threading.Lock(), logging.getLogger("lab"), sqlite3.connect(":memory:")
    MIXED = {"lock": threading.Lock(), "scale": 1, "gone": 0}
    SOURCE = open(__file__)

    class Tree:
        def __init__(self, **values): self.values = values
        def __getattr__(self, name): return self.values[name] if name in self.values else getattr(object(), name)
    TREE = Tree(leaf=1)
"""
MODELS = """
    import dataclasses, enum, functools, threading, typing
    import importlib, os, sys, torch
    from os import environ
    from sys import path
    from . import settings
    from .settings import OPTIONS, SIZES, UNSET

    class Kind(enum.Enum):
        A = 1
    class Pair(typing.NamedTuple):
        left: int = 0
    @dataclasses.dataclass
    class Shape:
        sizes: list = dataclasses.field(default_factory=list)

    class Base(torch.nn.Module):
        gain, guard = 1, threading.Lock()
        def name(self): return "base"
    class Net(Base):
        def name(self): return "net"
        @property
        def rate(self): return settings.RATE
        @torch.no_grad()
        def forward(self, by=1, given=UNSET): return self.gain * by, given is UNSET, torch.is_grad_enabled()

    def counter():
        count = 0
        def add():
            nonlocal count
            count += 1
        return add, lambda: count
    add, total = counter()

    OFFSET, _connection, _opened, _files = 0, None, False, {}
    environ["LAB_MODE"] = "default"
    @functools.cache
    def cached(): return OFFSET
    def connection():
        global _connection, _opened
        if not _opened:
            _connection, _opened = threading.Lock(), True
        _files["a"] = threading.Lock()
        return _connection.locked()
    def helper(): return "original"

    def look(net, name):
        from . import late
        with settings.LOCK, settings.MIXED["lock"], net.guard:
            add()
            settings.SOURCE.seek(0)
            return {
                "global": (net.rate, vars(settings.ARGS), getattr(settings, name), settings.TREE.leaf, late.VALUE),
                "in place": (SIZES, OPTIONS.depth, settings.MIXED["scale"], sorted(settings.MIXED)),
                "identity": (net.options is OPTIONS is settings.OPTIONS, net.sizes is SIZES is settings.SIZES),
                "class": (net(), net.name(), Kind.A.value, Pair().left, Shape().sizes),
                "registry": {key: value() for key, value in settings.REGISTRY.items()},
                "functions": (total(), cached(), helper(), connection() or _connection.locked()),
                "a library's own": (environ is os.environ, path is sys.path, environ["LAB_MODE"]),
                "by a computed name": importlib.import_module("lab.zoo." + name.lower()).size(),
                "made again": (settings.DATABASE.execute("select 1").fetchone(), settings.SOURCE.fileno() > 0),
            }
"""


def test_the_users_modules_are_as_they_were_at_the_call(write, monkeypatch):
    monkeypatch.setenv("LAB_MODE", "")
    write("lab.__init__", "")
    settings, late = write("lab.settings", SETTINGS), write("lab.late", "VALUE = 0")
    models = write("lab.models", MODELS)
    write("lab.zoo.dynamic", "SIZE = 0\ndef size(): return SIZE").SIZE = 6
    write("plugin", "from lab.settings import REGISTRY\ndef seven(): return 7\nREGISTRY['plugin'] = seven")
    settings.RATE, settings.ARGS, settings.DYNAMIC = 2, settings.argparse.Namespace(lr=0.5), "second"
    settings.SIZES.append(2)
    settings.OPTIONS.depth = settings.MIXED["scale"] = settings.TREE.values["leaf"] = 3
    del settings.MIXED["gone"], models.Net.name
    settings.REGISTRY["local"] = lambda: settings.RATE
    late.VALUE = models.Base.gain = models.OFFSET = 4
    models.Net.forward.__wrapped__.__defaults__ = (5, settings.UNSET)
    original = models.helper
    models.helper = functools.wraps(original)(lambda: f"around the {original()}")
    os.environ["LAB_MODE"] = "chosen"
    models.add()
    models.connection()
    net = models.Net()
    net.options, net.sizes = settings.OPTIONS, settings.SIZES
    with contextlib.closing(settings.SOURCE), contextlib.closing(settings.DATABASE):
        assert agreed(models.look, net, "DYNAMIC") == {
            "global": (2, {"lr": 0.5}, "second", 3, 4),
            "in place": ([1, 2], 3, 3, ["lock", "scale"]),
            "identity": (True, True),
            "class": ((20, True, False), "base", 1, 0, []),
            "registry": {"plugin": 7, "local": 2},
            "functions": (2, 4, "around the original", False),
            "a library's own": (True, True, "chosen"),
            "by a computed name": 6,
            "made again": ((1,), True),
        }


def test_what_caches_dispatch_tables_and_a_threads_variables_hold_is_the_callers(write):
    lab = write(
        "hidden",
        """
        import contextvars, functools, threading, types
        SCALE, LOCAL, CONTEXT = 1, threading.local(), contextvars.ContextVar("scale", default=1)
        LOCAL.scale = 1

        @functools.lru_cache
        def settings(name="train", *, depth=1): return types.SimpleNamespace(scale=1)

        @functools.cache
        def scale(): return SCALE

        @functools.cache
        def lock(): return threading.Lock()

        @functools.singledispatch
        def weight(value): return 1

        FIRST = settings(), scale()

        def read():
            cached = [each.scale for each in (settings(), settings("test"), settings(("a", 1), depth=2), settings(2))]
            return cached, scale(), weight(0), LOCAL.scale, CONTEXT.get(), lock().locked(), FIRST[0] is settings()
        """,
    )
    lab.settings().scale, lab.settings("test").scale, lab.settings(("a", 1), depth=2).scale = 2, 3, 4
    lab.SCALE, lab.LOCAL.scale = 5, 7
    lab.scale.cache_clear()
    lab.weight.register(int, lambda value: 6)
    lab.CONTEXT.set(8)
    lab.lock()
    assert agreed(lab.read) == ([2, 3, 4, 1], 5, 6, 7, 8, False, True)


def test_a_large_global_is_sent_only_if_it_is_used_and_then_shared(write):
    tables = write("tables", "USED = UNUSED = None\ndef total(): return USED.sum()\ndef other(): return UNUSED")
    tables.USED, tables.UNUSED = torch.ones(1 << 18), torch.ones(1 << 20)
    with contextlib.closing(serialization.serialize(serialization.with_carrier({"": lambda: tables.total()}))) as sent:
        private, shared = (os.fstat(fd).st_size for fd in sent.fds())
    assert private < tables.USED.nbytes <= shared < tables.UNUSED.nbytes


def test_a_global_that_can_be_neither_sent_nor_made_again_is_named(write):
    jobs = write("user_jobs", "QUEUE = None\ndef size(): return QUEUE is None")
    jobs.QUEUE = threading.Lock()
    with pytest.raises(SetupError, match=r"user_jobs\.QUEUE cannot be sent.*builds the model.*abreast run"):
        on_two(jobs.size)


def test_a_module_that_trains_on_import_is_not_imported_again(write, tmp_path):
    starts = tmp_path / "starts"
    text = f"""
        import abreast
        with open({str(starts)!r}, "a") as file:
            file.write("x")
        FACTOR = 2
        class Thing:
            def times(self, x): return FACTOR * x
        EARLY = abreast.launch(Thing().times, 1, devices=DEVICES)
    """
    one = write("trains_alone", text.replace("DEVICES", "'cpu'"))
    write("trains.parts", "from trains import Thing\ndef times(x): return Thing().times(x)", load=False)
    two = write("trains.__init__", text.replace("DEVICES", "['cpu'] * 2"))
    parts = importlib.import_module("trains.parts")
    one.FACTOR, two.FACTOR = 3, 5
    assert agreed(lambda: (one.Thing().times(1), parts.times(1), two.EARLY)) == (3, 5, [2, 2])
    assert starts.read_text() == "xx"


def test_edited_and_unlisted_files_run_as_the_caller_has_them(write, tmp_path, monkeypatch):
    text = "LIMIT = 1\nclass Net:\n    def value(self): return 10 + LIMIT\n"
    constant, method, broken = (write(name, text) for name in ("constant", "method", "broken"))
    user = write("importer", "from method import Net\ndef value(): return Net().value()")
    write("constant", text.replace("= 1", "= 2"))
    write("method", text.replace("10", "20"))
    write("broken", "def (")
    spec = importlib.util.spec_from_file_location("from_a_path", write("far.away", text, load=False))
    monkeypatch.setitem(sys.modules, spec.name, away := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(away)

    def values():
        away.LIMIT = 5  # the module and its functions have the same globals
        return [each.Net().value() for each in (constant, method, broken, away)], user.value()

    assert agreed(values) == ([11, 11, 11, 15], 11)


def test_a_restart_runs_the_code_that_the_job_began_with(write, tmp_path):
    text = "from tests.reference import loss_of\ndef step(model, batch): return loss_of(model, batch)\n"
    task, path = write("task", text), tmp_path / "task.py"

    class EditAndDie(Callback):
        def on_step_end(self, run):
            if run.step == 2 and run.world.is_main and path.read_text() == text:
                path.write_text("raise RuntimeError('the next experiment')")
                os.kill(os.getpid(), signal.SIGKILL)

    model, plain = make_model(), make_model()
    options = {"devices": ["cpu"] * 2, "restarts": 1, "run_dir": tmp_path / "run", "progress": False, "timeout": 60}
    with pytest.warns(AbreastWarning, match="Restart 1"):
        abreast.Trainer(model, make_sgd(model), task.step, callbacks=[EditAndDie()], **options).fit(make_loader())
    plain_loop(plain, make_sgd(plain), make_loader())
    assert_same_weights(model.state_dict(), plain)


def test_a_restart_refuses_an_edited_file_that_only_workers_import(write, tmp_path):
    path = write("only_in_workers", "VALUE = 1", load=False)

    def step(model, batch):
        if importlib.import_module("only_in_workers").VALUE == 1:
            abreast.world().barrier()
            path.write_text("VALUE = 20")
            os.kill(os.getpid(), signal.SIGKILL)

    model = make_model()
    options = {"devices": ["cpu"] * 2, "restarts": 1, "run_dir": tmp_path / "run", "progress": False, "timeout": 60}
    with pytest.warns(AbreastWarning, match="Restart 1"), pytest.raises(SetupError, match="edited during the job"):
        abreast.Trainer(model, make_sgd(model), step, **options).fit(make_loader())


def two_steps():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.GELU(), nn.SiLU(), nn.Tanh(), nn.Softplus(), nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        model(X).sum().backward()
        optimizer.step()
    return [parameter.tolist() for parameter in model.parameters()]


def test_patches_and_global_hooks_are_in_force_until_they_are_undone(write):
    plain, linear = two_steps(), nn.Linear.forward
    text = """
        from torch import nn
        original = nn.Tanh.forward
        def forward(self, x): return 2 * original(self, x)
        nn.Tanh.forward = forward
        handle = nn.modules.module.register_module_forward_pre_hook(lambda module, inputs: (inputs[0] + 0.1,))
    """

    @functools.wraps(linear)
    def forward(self, x):
        return 3 * linear(self, x)

    def shrink(optimizer, *_):
        optimizer.param_groups[0]["lr"] /= 2

    with contextlib.ExitStack() as undo, pytest.MonkeyPatch.context() as patch:
        on_import = write("patches_on_import", text)
        undo.callback(setattr, nn.Tanh, "forward", on_import.original)
        undo.enter_context(on_import.handle)
        patch.setattr(nn.Linear, "forward", forward)
        patch.setattr(nn.GELU, "forward", nn.Softsign.forward)
        patch.setattr(F, "softplus", lambda x, *_: x.abs())
        patch.setattr(nn.SiLU, "forward", lambda self, x: x.sin())
        undo.enter_context(nn.modules.module.register_module_forward_hook(lambda module, inputs, output: output / 2))
        undo.enter_context(register_optimizer_step_post_hook(shrink))
        assert agreed(two_steps) != plain
    assert agreed(lambda: (on_import.forward.__name__, two_steps()))[1] == plain


@pytest.mark.parametrize("devices", [1, 2])
def test_a_patch_to_an_optimizers_class_is_not_passed_by(devices, monkeypatch):
    model, plain, original = make_model(), make_model(), torch.optim.SGD.step

    def step(self):
        self.param_groups[0]["lr"] /= 2
        original(self)

    monkeypatch.setattr(torch.optim.SGD, "step", step)
    abreast.Trainer(model, make_sgd(model), loss_of, devices=["cpu"] * devices, progress=False).fit(make_loader())
    plain_loop(plain, make_sgd(plain), make_loader())
    assert_same_weights(model.state_dict(), plain)


def test_one_librarys_patch_of_another_and_a_librarys_constants_are_in_force(write, tmp_path):
    (tmp_path / "both-1.dist-info").mkdir()
    (tmp_path / "both-1.dist-info" / "RECORD").write_text("installed_layers.py,,\ninstalled_kernels.py,,")
    text = """
        import torch
        GAIN, TABLE = 1, {"offset": 0}
        def activation(x): return x
        class Layer(torch.nn.Module):
            def forward(self, x): return GAIN * activation(x) + TABLE["offset"]
    """
    layers = write("installed_layers", text)
    write("installed_kernels", "def fused(x): return 2 * x\ndef apply(module): module.activation = fused")
    text = """
        import installed_kernels, installed_layers
        def prepare():
            installed_kernels.apply(installed_layers)
            installed_layers.GAIN, installed_layers.TABLE["offset"] = 3, 1
    """
    write("preparation", text).prepare()
    assert agreed(layers.Layer(), 1) == 7


def test_a_patch_that_cannot_be_sent_is_named(monkeypatch):
    lock = threading.Lock()
    monkeypatch.setattr(nn.Identity, "forward", lambda self, x: lock and x)
    with pytest.raises(SetupError, match=r"Identity\.forward cannot be sent.*lock"):
        on_two(lambda model: model(1), nn.Identity())


def test_a_global_hook_that_cannot_be_sent_is_named():
    lock = threading.Lock()
    hook = register_optimizer_step_post_hook(lambda *_: lock)
    with hook, pytest.raises(SetupError, match=r"global hooks.*optimizer_post_hooks.*variable lock.*abreast run"):
        on_two(int)


def test_process_settings_are_the_callers():
    from torch._functorch import config

    def look():
        os.umask(mask := os.umask(0))
        dtype = F.linear(X, X).dtype
        return mask, dtype, (X * 1e-39).any().item(), np.geterr(), config.cse, torch.is_anomaly_check_nan_enabled()

    plain = agreed(look)
    with contextlib.ExitStack() as undo:
        undo.callback(os.umask, os.umask(0o027))
        undo.callback(torch.set_flush_denormal, False)
        torch.set_flush_denormal(True)
        undo.enter_context(np.errstate(divide="raise"))
        undo.enter_context(config.patch(cse=False))
        undo.enter_context(torch.autograd.set_detect_anomaly(True, check_nan=False))
        undo.enter_context(torch.autocast("cpu", torch.bfloat16))
        assert all(now != before for now, before in zip(agreed(look), plain, strict=True))


@pytest.mark.gpu(count=2)
def test_a_default_accelerator_is_each_workers_own():
    def look():
        return torch.ones(1).device == abreast.world().device, abreast.world().all_gather_object(1)

    with ACCELERATOR:
        assert abreast.launch(look, devices=2, timeout=60) == [(True, [1, 1])] * 2


class Scaled(torch.optim.SGD):
    def __getstate__(self):
        return {**super().__getstate__(), "kept": self.kept}


class Tagged(nn.Parameter):
    pass


class Vocabulary(collections.defaultdict):
    pass


def test_what_pickle_would_lose_arrives():
    model, free, words = nn.Linear(4, 1), torch.ones(4, requires_grad=True), Vocabulary(int, a=1)
    model.bias = Tagged(torch.zeros(1))
    model.bias.tag = words.unknown = "tag"
    for tensor in (model.bias, free):
        tensor.register_hook(lambda gradient: gradient * 5)
    model.register_forward_hook(lambda module, inputs, output: output * 2)
    optimizer = Scaled(model.parameters(), lr=1.0)
    optimizer.kept, optimizer.factor, optimizer.lock = 1, 0.5, threading.Lock()
    optimizer.register_step_pre_hook(lambda self, *_: self.param_groups[0].update(lr=self.factor))

    def look():
        for _ in range(100):  # none of these may take the id of the hook above
            model.register_forward_hook(lambda *_: None)
        model(free).sum().backward()
        optimizer.step()
        return type(model.bias), model.bias.tag, model.bias.item(), free.grad.tolist(), words.unknown, safe_open

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert agreed(look)[:3] == (Tagged, "tag", -5.0)
