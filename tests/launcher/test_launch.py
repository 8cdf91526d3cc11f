"""abreast.launch behaves like an ordinary call."""

import contextlib
import importlib
import importlib.util
import io
import logging
import os
import random
import sys
import threading
import time
import warnings
from collections import namedtuple

import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

import abreast
from abreast import comm
from abreast.errors import SetupError
from abreast.launcher import attempt, join, plan_for, run_workers, to_caller, warm_start
from abreast.strategies.needs import Needs
from tests.support.processes import is_alive


def on_two(fn, *args, **options):
    return abreast.launch(fn, *args, devices=["cpu", "cpu"], timeout=60, **options)


def place():
    world = abreast.world()
    total = world.all_reduce(torch.tensor(world.rank + 1)).item()
    return world.rank, world.size, world.local_rank, world.node_rank, total


def test_each_ranks_result_comes_back_in_order():
    assert abreast.launch(place, devices=["cpu"] * 3) == [(rank, 3, rank, 0, 6) for rank in range(3)]


def test_outside_a_launch_the_world_has_one_rank():
    assert place() == (0, 1, 0, 0, 1)
    assert abreast.launch(os.getpid, devices="cpu") == [os.getpid()]
    assert attempt() == 0


def test_a_launch_inside_a_launch_joins_it():
    def outer():
        with pytest.raises(SetupError, match=r"contradicts launch, which has 2 ranks"):
            abreast.launch(os.getpid, devices=3)
        return os.getpid(), abreast.launch(os.getpid), abreast.launch(os.getpid, devices=2)

    results = on_two(outer)
    pids = [pid for pid, _, _ in results]
    assert [inner for _, *inner in results] == [[pids, pids]] * 2


def test_workers_and_descriptors_are_gone_after_each_call():
    on_two(int)
    before = psutil.Process().num_fds()
    first, second = on_two(os.getpid), on_two(os.getpid)
    assert len({*first, *second}) == 4
    assert not any(map(is_alive, first + second))
    assert psutil.Process().num_fds() <= before


def test_two_threads_may_launch_at_once():
    results = {}
    threads = [threading.Thread(target=lambda key=key: results.update({key: on_two(place)})) for key in "ab"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(120)
    assert results == dict.fromkeys("ab", [(0, 2, 0, 0, 3), (1, 2, 1, 0, 3)])  # noqa: RUF024


def test_a_local_run_listens_on_loopback_only():
    def addresses():
        join(plan_for("cpu", Needs(transport="torch", process_group=True)), timeout=60).barrier()
        dist.barrier()
        return [c.laddr.ip for c in psutil.Process().net_connections() if c.status == psutil.CONN_LISTEN]

    for found in on_two(addresses):
        assert set(found) <= {"127.0.0.1", "::1"}
        assert found


def test_a_worker_starts_from_the_callers_present_state(tmp_path, monkeypatch):
    def look():
        return {
            "cwd": os.getcwd(),
            "variable": os.environ.get("SOME_SETTING"),
            "path": sys.path,
            "argv": sys.argv,
            "dtype": torch.get_default_dtype(),
            "deterministic": torch.are_deterministic_algorithms_enabled(),
            "matmul": torch.get_float32_matmul_precision(),
            "benchmark": torch.backends.cudnn.benchmark,
            "grad": torch.is_grad_enabled(),
        }

    plain = look()
    assert on_two(look) == [plain] * 2
    with contextlib.ExitStack() as undo, monkeypatch.context() as patch:
        patch.chdir(tmp_path)
        patch.setenv("SOME_SETTING", "é")
        patch.syspath_prepend(tmp_path)
        patch.setattr(sys, "argv", ["train.py", "--lr"])
        patch.setattr(torch.backends.cudnn, "benchmark", True)
        for change, new, old in [
            (torch.set_default_dtype, torch.float64, plain["dtype"]),
            (torch.use_deterministic_algorithms, True, plain["deterministic"]),
            (torch.set_float32_matmul_precision, "high", plain["matmul"]),
            (torch.set_grad_enabled, False, True),
        ]:
            change(new)
            undo.callback(change, old)
        assert on_two(look) == [look()] * 2


def test_rank_0_continues_the_callers_generators_and_others_have_their_own():
    def draw():
        return random.random(), np.random.rand(), torch.rand(()).item()

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(5)
        first, second = on_two(draw), on_two(draw)
        assert first == second
        assert first[0] == draw()
    assert not set(first[0]) & set(first[1])


def test_cpu_threads_are_divided(monkeypatch):
    from abreast.comm import cores
    from abreast.launcher.process_group import threads_each

    monkeypatch.setattr(cores, "cpu_quota", lambda: None)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 16)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(12)), raising=False)
    assert [threads_each(ranks) for ranks in (1, 2, 5, 20)] == [12, 6, 2, 1]
    with monkeypatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", "3")
        assert threads_each(2) == 3
    assert on_two(lambda: torch._C.get_num_threads()) == [6, 6]
    monkeypatch.setattr(cores, "cpu_quota", lambda: 5)
    assert [threads_each(ranks) for ranks in (1, 2, 20)] == [5, 2, 1]
    monkeypatch.setattr(torch, "set_num_threads", (alone := []).append)
    abreast.launch(lambda: None, devices=1)
    assert alone == [5]


def test_a_users_module_is_never_stale(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    for text in ("first", "and second"):
        (tmp_path / "edited_between_calls.py").write_text(f"TEXT = {text!r}")
        assert on_two(lambda: importlib.import_module("edited_between_calls").TEXT) == [text] * 2


def test_installed_modules_that_workers_needed_are_ready_in_later_calls():
    def load():
        known = "xmlrpc.client" in sys.modules
        importlib.import_module("xmlrpc.client")
        return known

    on_two(load)
    assert on_two(load) == [sys.platform == "linux"] * 2


def test_a_module_that_workers_cannot_import_goes_by_value(tmp_path, monkeypatch):
    (tmp_path / "off.py").write_text("FACTOR = 3\nclass Thing: pass\ndef triple(x): return FACTOR * x, Thing()")
    spec = importlib.util.spec_from_file_location("off_the_path", tmp_path / "off.py")
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, spec.name, module)
    spec.loader.exec_module(module)
    assert [(value, type(thing)) for value, thing in on_two(module.triple, 2)] == [(6, module.Thing)] * 2


@pytest.mark.backend
def test_a_package_that_starts_a_thread_on_import_is_kept_out_of_the_server(tmp_path, monkeypatch):
    source = "import threading\nthread = threading.Thread(target=threading.Event().wait, daemon=True)\nthread.start()"
    (tmp_path / "starts_a_thread.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    for name, value in {"_servers": {}, "_learned": {}, "_unsafe": set(), "_unsafe_imports": []}.items():
        monkeypatch.setattr(warm_start, name, value)
    try:
        warm_start.get_server().learn(["starts_a_thread"])
        assert on_two(lambda: importlib.import_module("starts_a_thread").thread.is_alive()) == [True] * 2
        assert warm_start._unsafe_imports == ["starts_a_thread"]
    finally:
        warm_start._close_servers()


def test_a_killed_server_is_replaced():
    on_two(int)
    server = warm_start._servers[True].process
    server.kill()
    server.wait()
    assert on_two(place) == [(0, 2, 0, 0, 3), (1, 2, 1, 0, 3)]


def test_a_local_class_comes_back_as_itself_and_unchanged():
    class Box:
        def get(self):
            return self.value

    method, Pair = Box.get, namedtuple("Pair", "a b")
    results = on_two(lambda: (Box(), Pair(1, 2)))
    assert [(type(box), type(pair)) for box, pair in results] == [(Box, Pair)] * 2
    assert Box.get is method


def test_loader_workers_run_inside_a_worker():
    class Squares(Dataset):
        def __len__(self):
            return 6

        def __getitem__(self, index):
            return index**2

    loader = DataLoader(Squares(), batch_size=3, num_workers=1, persistent_workers=True)
    assert on_two(lambda loader: [batch.tolist() for batch in loader], loader) == [[[0, 1, 4], [9, 16, 25]]] * 2


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_dataset_is_shared_until_a_worker_writes_to_it():
    def look(dataset, weights):
        world, (data,) = abreast.world(), dataset.tensors
        total = data.sum().item()
        world.barrier()
        spans = {m: [int(end, 16) for end in m.addr.split("-")] for m in psutil.Process().memory_maps(grouped=False)}
        (mapping,) = (m for m, (start, stop) in spans.items() if start <= data.data_ptr() < stop)
        world.barrier()
        data[world.rank] = weights[world.rank] = 7
        world.barrier()
        return total, mapping.shared_clean + mapping.shared_dirty >= data.nbytes, data[:2].tolist(), weights.tolist()

    dataset, weights = TensorDataset(torch.ones(1 << 20)), torch.zeros(2)
    assert on_two(look, dataset, weights) == [(1 << 20, True, [7, 1], [7, 0]), (1 << 20, True, [1, 7], [0, 7])]
    assert dataset.tensors[0].sum() == 1 << 20
    assert not weights.any()


def test_prints_reach_a_stream_that_is_not_a_file():
    def speak():
        if abreast.world().rank == 1:
            print("ünïcode")
            print("x" * 200_000, end="")
            print("trouble", file=sys.stderr)

    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        on_two(speak)
    assert out.getvalue() == "ünïcode\n" + "x" * 200_000
    assert "trouble\n" in err.getvalue()


def test_warnings_reach_the_caller_once_and_obey_its_filters():
    with pytest.warns(FutureWarning) as caught:
        on_two(lambda: warnings.warn("mind this", FutureWarning, stacklevel=1))
    assert [(str(w.message), w.filename) for w in caught if w.category is FutureWarning] == [("mind this", __file__)]
    with warnings.catch_warnings(), pytest.raises(UserWarning, match="mind that"):
        warnings.filterwarnings("error", "mind that")
        on_two(lambda: (warnings.warn("mind that", stacklevel=1), time.sleep(600)))


def test_log_records_reach_the_callers_handlers(caplog):
    with caplog.at_level(logging.INFO):
        on_two(lambda: logging.getLogger("mine").info("from %d", abreast.world().rank))
    assert sorted(record.getMessage() for record in caplog.records if record.name == "mine") == ["from 0", "from 1"]


@pytest.mark.parametrize("needs", [Needs(), Needs("dp", replicas="threads")], ids=lambda needs: needs.name)
def test_messages_come_in_order_and_references_between_parts_survive(needs):
    def work(parts):
        for number in range(300):
            to_caller((abreast.world().rank, number))
        return parts["optimizer"].param_groups[0]["params"][0] is parts["model"].weight

    model, heard = nn.Linear(2, 2), []
    parts = {"model": model, "optimizer": torch.optim.SGD(model.parameters())}
    assert run_workers(plan_for(["cpu"] * 2, needs), work, parts, timeout=60, on_message=heard.append) == [True] * 2
    for rank in range(2):
        assert [number for sender, number in heard if sender == rank] == list(range(300))


def test_a_users_process_group_is_respected_and_leaves_shared_memory_on(tmp_path):
    def work():
        world = abreast.world()
        dist.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=world.rank, world_size=2)
        group = dist.group.WORLD
        assert join(plan_for("cpu", Needs(process_group=True)), timeout=60) is world
        other = join(plan_for("cpu", Needs(transport="torch")), timeout=60)
        assert other is not world and other is join(plan_for("cpu", Needs(transport="torch")), timeout=60)
        return dist.group.WORLD is group, comm.transport_name(world)

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        assert on_two(work) == [(True, "shm")] * 2


def test_bad_arguments_are_refused():
    with pytest.raises(TypeError, match="takes a function"):
        abreast.launch(2, place)
    with pytest.raises(ValueError, match="timeout must be"):
        abreast.launch(place, timeout=0)
    with pytest.raises(SetupError, match=r"Unknown strategy 'dpp'.*'ddp'"):
        abreast.launch(place, strategy="dpp")
