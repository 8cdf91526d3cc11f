"""A rank that is stuck outside the collectives is named. Stuck code here waits until a warning has named it."""

import contextlib
import ctypes
import faulthandler
import io
import os
import pdb
import signal
import sys
import threading
import time
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset

import abreast
from abreast import comm
from abreast.callbacks import Callback, Logger
from abreast.checkpoint import write
from abreast.comm import sentinel, stalls, watchdog
from abreast.errors import AbreastWarning
from abreast.strategies.needs import Needs
from tests.reference import assert_same_weights, loss_of, make_loader, make_model, make_sgd, plain_loop
from tests.support.backends import require
from tests.support.processes import Job, host, run, torchrun, wait_for, write_script

PATIENCE = 0.1
NOTICED = 0.3
"""A pause that is named, unless it is known to be normal."""


@pytest.fixture
def told(tmp_path, monkeypatch):
    """The warnings about hangs. Each is also written to a file, for which `stuck` waits."""
    texts = []

    def show(message, category, *_):
        if "no progress" in str(message) or "has waited" in str(message):
            assert category is AbreastWarning
            texts.append(str(message))
            with open("told", "a") as file:
                print(message, file=file)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(watchdog, "WARN_AFTER", PATIENCE)
    monkeypatch.setattr(sentinel, "PERIOD", 0.02)
    (tmp_path / "told").touch()
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = show
        yield texts


def is_named(name):
    with open("told") as file:
        return f" in {name}" in file.read()


def stuck(name):
    wait_for(lambda: is_named(name), 60, f"a warning about {name}")


def naming(texts, name):
    return [text for text in texts if f" in {name}" in text]


def seconds_in(text):
    return float(text.partition("no progress for ")[2].split()[0])


def trainer_of(step=loss_of, **options):
    model = make_model()
    return abreast.Trainer(model, make_sgd(model), step, **{"devices": "cpu", "progress": False, **options})


def stuck_step(model, batch):
    if abreast.position().step == 1 and abreast.position().training:
        stuck("stuck_step")
    return loss_of(model, batch)


class StuckSamples(Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return self.read_sample(index)

    def read_sample(self, index):
        stuck("read_sample")
        return make_loader().dataset[index]


@pytest.mark.parametrize(
    "where", ["step", "callback", "loader", "loader worker", "evaluate", "predict", "builder", "saving"]
)
def test_the_only_rank_is_named_with_its_stack_and_goes_on(told, where, monkeypatch):
    class Stuck(Callback):
        def on_epoch_end(self, run):
            stuck("on_epoch_end")

    def user_code(model=None, batch=None):
        stuck("user_code")
        return make_model() if model is None else loss_of(model, batch).reshape(1).expand(len(batch[0])).mean()

    def predictions(model, batch):
        stuck("predictions")
        return model(batch[0])

    threads, name = set(threading.enumerate()), "user_code"
    if where == "step":
        name, trainer, expected = "stuck_step", trainer_of(stuck_step), make_model()
        trainer.fit(make_loader())
        plain_loop(expected, make_sgd(expected), make_loader())
        assert_same_weights(trainer.model, expected)
    elif where == "callback":
        name = "on_epoch_end"
        trainer_of(callbacks=[Stuck()]).fit(make_loader())
    elif where.startswith("loader"):
        name = "read_sample"
        trainer_of().fit(DataLoader(StuckSamples(), 2, num_workers=int(where == "loader worker")))
    elif where == "saving":
        name, write_file = "slow_disk", write.write_file

        def slow_disk(*arguments):
            stuck("slow_disk")
            return write_file(*arguments)

        monkeypatch.setattr(write, "write_file", slow_disk)
        trainer_of(run_dir="run").fit(make_loader())
    elif where == "evaluate":
        trainer_of(user_code).evaluate(make_loader())
    elif where == "predict":
        name = "predictions"
        trainer_of().predict(make_loader(), predictions)
    else:
        abreast.Trainer(user_code, make_sgd, loss_of, devices="cpu", progress=False).fit(make_loader())
    assert "`timeout` does not" in naming(told, name)[0]
    assert not [thread for thread in set(threading.enumerate()) - threads if thread.name.startswith("abreast")]


def test_so_is_a_loader_worker_under_perf_which_blocks_the_signal_that_asks_for_its_stack(told):
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGWINCH])
    try:
        trainer_of().fit(DataLoader(StuckSamples(), 2, num_workers=1))
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
    assert naming(told, "read_sample")


@pytest.mark.parametrize("strategy", ["ddp", "dp"])
def test_all_ranks_stuck_give_one_warning_with_each_stack(told, strategy):
    def on_rank_0():
        stuck("on_rank_0")
        stuck("on_rank_1")
        time.sleep(NOTICED)  # time for the other rank to say it again

    def on_rank_1():
        stuck("on_rank_0")
        stuck("on_rank_1")
        time.sleep(NOTICED)

    def step(model, batch):
        if abreast.position().step == 1:
            abreast.world().barrier()
            watchdog.WARN_AFTER = 0.4
            (on_rank_0, on_rank_1)[abreast.world().rank]()
        return loss_of(model, batch)

    trainer_of(step, devices=2, strategy=strategy).fit(make_loader())
    both = [text for text in naming(naming(told, "on_rank_0"), "on_rank_1") if "no progress" in text]
    text = both[0]
    assert len(set(map(seconds_in, both))) == len(both)
    assert " in on_rank_0" in text.partition("The stack of rank 0")[2]
    assert " in on_rank_1" in text.partition("The stack of rank 1")[2]


def test_a_short_timeout_brings_the_warning_sooner_and_ends_nothing(told, monkeypatch):
    monkeypatch.setattr(watchdog, "WARN_AFTER", 30.0)
    trainer_of(stuck_step, timeout=0.4).fit(make_loader())
    assert seconds_in(naming(told, "stuck_step")[0]) < 30


def test_a_stuck_logger_is_named_by_the_caller(told):
    class Slow(Logger):
        def log(self, *_):
            stuck("log")

        def close(self, *_):
            uploading()

    def uploading():
        stuck("uploading")

    trainer_of(devices=2, callbacks=[Slow()]).fit(make_loader(), steps=1)
    assert naming(told, "log") and naming(told, "uploading")


def test_data_that_is_stuck_before_any_worker_starts_is_named(told):
    caller = os.getpid()

    def listing_files():
        os.getpid() != caller or stuck("listing_files")

    class Remote(list):
        def __len__(self):
            listing_files()
            return list.__len__(self)

        def __reduce__(self):
            stuck("__reduce__")
            return list, (self[:],)

    trainer_of(devices=2).fit(DataLoader(Remote(make_loader().dataset), 8), steps=1)
    assert naming(told, "listing_files") and naming(told, "__reduce__")


def test_under_an_error_filter_the_warning_is_printed_and_the_run_goes_on(told, capsys):
    seen = []

    def step(model, batch):
        wait_for(lambda: seen.append(capsys.readouterr().err) or " in step" in "".join(seen), 60)
        return loss_of(model, batch)

    warnings.simplefilter("error", AbreastWarning)
    trainer_of(step).fit(make_loader(), steps=1)
    assert "abreast: There has been no progress" in "".join(seen) and "Traceback" not in "".join(seen)


def test_slow_regular_steps_are_told_once_and_a_slow_first_step_hides_no_later_hang(told, monkeypatch):
    def regular(model, batch):
        time.sleep(0.5)
        return loss_of(model, batch)

    monkeypatch.setattr(stalls, "GROWTH", 1000)
    trainer_of(regular).fit(make_loader(), steps=3)
    assert len(naming(told, "regular")) <= 1

    def compiled(model, batch):
        if abreast.position().step in (0, 4):
            count = len(naming(told, "compiled"))
            wait_for(lambda: len(naming(told, "compiled")) > count, 60)
            time.sleep(0 if count else 1)
        return loss_of(model, batch)

    trainer_of(compiled).fit(make_loader())
    assert seconds_in(naming(told, "compiled")[-1]) < 2


def test_a_trainer_inside_a_callback_is_named_once(told, monkeypatch):
    def inner(model, batch):
        stuck("inner")
        time.sleep(NOTICED)
        return model(batch[0])

    class Nested(Callback):
        def on_fit_end(self, run):
            trainer_of().predict([next(iter(make_loader()))], inner)

    monkeypatch.setattr(stalls, "GROWTH", 1000)
    trainer_of(callbacks=[Nested()]).fit(make_loader(), steps=1)
    assert len(naming(told, "inner")) == 1


def test_a_hang_is_named_again_at_a_longer_interval(told):
    with comm.watching(comm.alone()):
        wait_for(lambda: len(told) == 2, 60)
    assert list(map(seconds_in, told)) == [PATIENCE, 10 * PATIENCE]


def test_a_later_update_on_own_batches_is_named(told):
    model = make_model()
    engine = abreast.Engine(model, make_sgd(model), stuck_step)
    for batch in make_loader(16):
        engine.update(batch)
    engine.close()
    assert naming(told, "stuck_step")


def test_a_launched_function_an_idle_engine_and_a_breakpoint_are_left_alone(told):
    def at_leisure():
        time.sleep(NOTICED)

    class Keyboard(io.StringIO):
        def readline(self):
            at_leisure()
            return "quit\n"

    def step(model, batch):
        if abreast.position().step == 2:
            stuck("step")
        return loss_of(model, batch)

    def loop():
        at_leisure()
        model = make_model()
        engine = abreast.Engine(model, make_sgd(model), step)
        for batch in engine.batches(make_loader()):
            engine.update(batch)
            if engine.step == 1:
                at_leisure()

    abreast.launch(loop, devices="cpu")
    with comm.watching(comm.alone()):
        debugger = pdb.Pdb(stdin=Keyboard(), stdout=io.StringIO(), nosigint=True, readrc=False)
        debugger.reset()
        debugger.interaction(sys._getframe(), None)
    assert naming(told, "step") and not naming(told, "at_leisure")


def raw_calls():
    """Rank 1 joins each call only once a warning has shown where both ranks are."""
    world, one = abreast.world(), torch.ones(1)
    watchdog.WARN_AFTER, sentinel.PERIOD = 0.4, 0.02

    def late(name):
        if world.rank == 1:
            stuck(name)

    def in_a_loop():
        for _ in range(20):
            time.sleep(0.03 * world.rank)
            dist.all_reduce(one)
        for _ in range(20):
            time.sleep(0.03 * world.rank)
            dist.all_reduce(one, async_op=True).wait()

    def blocking():
        late("blocking")
        dist.all_reduce(one)

    def asynchronous():
        late("asynchronous")
        dist.all_reduce(one, async_op=True).wait()

    def step(model, batch):
        late("step")
        dist.barrier()
        return loss_of(model, batch)

    for call in (in_a_loop, blocking, asynchronous):
        call()
        world.barrier()
    trainer_of(step, devices="auto", timeout=100).fit(make_loader(), steps=1)


def assert_raw_calls_were_named(texts):
    for name, call in [("blocking", "torch.distributed.all_reduce"), ("asynchronous", "wait()"), ("step", "barrier")]:
        text = naming(texts, name)[0]
        assert "has not returned on rank 0" in text and call in text.partition("rank 0: in ")[2].partition(",")[0]
        assert " in late" in text.partition("The stack of rank 1")[2]


def test_a_raw_call_that_a_rank_does_not_join_is_named(told):
    abreast.launch(raw_calls, devices=2, strategy=Needs("ddp", process_group=True))
    assert_raw_calls_were_named(told)
    assert not naming(told, "in_a_loop")


UNDER_TORCHRUN = """
import warnings
import torch.distributed as dist
import abreast
from tests.comm.test_stalls import raw_calls

def show(message, *_):
    with open("told", "a") as file:
        print(message, end="\\n\\f", file=file)

warnings.showwarning = show
dist.init_process_group("gloo")
abreast.launch(raw_calls, devices="cpu")
"""


@pytest.mark.backend
def test_a_raw_call_is_named_under_torchrun(tmp_path):
    (tmp_path / "told").touch()
    torchrun(write_script(tmp_path, UNDER_TORCHRUN), cwd=tmp_path, env={"GLOO_SOCKET_IFNAME": "lo"})
    assert_raw_calls_were_named((tmp_path / "told").read_text().split("\f"))


linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's timers")


@linux
def test_native_code_that_holds_the_gil_is_shown_and_the_scripts_own_timer_is_kept(told, monkeypatch, capfd, tmp_path):
    def holds_the_gil(model, batch):
        for microseconds in (800_000, 8_000_000):  # a busy machine may have taught it a longer wait
            assert ctypes.PyDLL(None).usleep(microseconds) == 0  # it is not interrupted either
            if " in holds_the_gil" in capfd.readouterr().err:
                return loss_of(model, batch)
        pytest.fail("no stack was printed")

    monkeypatch.setattr(stalls, "LEAST_GIL_WAIT", 0.4)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [])
    with open(tmp_path / "own", "w") as own:
        faulthandler.dump_traceback_later(0.7, file=own)
        trainer_of(holds_the_gil).fit(make_loader(), steps=1)
        wait_for((tmp_path / "own").read_text, 60)
        faulthandler.cancel_dump_traceback_later()
    assert signal.pthread_sigmask(signal.SIG_BLOCK, []) == mask


@linux
def test_a_suspended_job_is_neither_warned_nor_timed_out(told, capfd, monkeypatch):
    monkeypatch.setattr(watchdog, "WARN_AFTER", 30.0)  # for the caller, which may take a while to pickle the call

    def work():
        world = abreast.world()
        pids = world.all_gather_object(os.getpid())
        stalls.LEAST_GIL_WAIT = 2.0
        watchdog.patience = stalls.patience = lambda member: 2.0
        comm.set_timeout(world, 2.5)
        with comm.watching(world):
            if world.rank == 1:
                time.sleep(0.3)
                both = " ".join(map(str, pids))
                os.system(f"kill -STOP {both}; sleep 2.6; kill -CONT {both}")
                time.sleep(0.3)
            world.barrier()

    abreast.launch(work, devices=2)
    assert told == [] and "most recent call first" not in capfd.readouterr().err


@linux
def test_a_fork_does_not_meet_the_sentinel(told):
    with comm.watching(comm.alone()):
        (before,) = [thread for thread in threading.enumerate() if thread.name == "abreast sentinel"]
        if (child := os.fork()) == 0:
            os._exit(len(stalls.watches) + (signal.SIGTTOU in signal.pthread_sigmask(signal.SIG_BLOCK, [])))
        assert os.waitpid(child, 0)[1] == 0 and not before.is_alive()
        stuck("test_a_fork_does_not_meet_the_sentinel")  # it is back afterwards


CUT = """
import os, sys, time, abreast
from abreast.comm import watchdog
from tests.comm.test_stalls import loss_of, make_loader, trainer_of, wait_for

def step(model, batch):
    if abreast.position().step == 1:
        open(f"ready{abreast.world().rank}", "w").close()
        wait_for(lambda: os.path.exists("cut"))
        watchdog.WARN_AFTER = 3
        if sys.argv[1] == "in the step":
            time.sleep(600)
    return loss_of(model, batch)

trainer_of(step, devices=2).fit(make_loader())
"""


@pytest.mark.backend
@pytest.mark.parametrize("where", ["in the exchange", "in the step"])
def test_a_cut_link_is_named_once_on_each_node(tmp_path, where):
    require("netns")
    command = [
        sys.executable,
        write_script(tmp_path, CUT),
        where,
    ]
    meeting = {"NNODES": 2, "MASTER_ADDR": "10.9.0.1", "MASTER_PORT": 29500}
    with host() as first, host() as second, contextlib.ExitStack() as stack:
        run([*first, "ip", "link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", second[2]])
        nodes = []
        for node, inside in enumerate((first, second)):
            run([*inside, "sh", "-c", f"ip addr add 10.9.0.{node + 1}/24 dev wire && ip link set wire up"])
            job = Job([*inside, *command], cwd=tmp_path, env={**meeting, "NODE_RANK": node})
            nodes.append(stack.enter_context(job))
        nodes[0].wait_for(lambda: len(list(tmp_path.glob("ready*"))) == 4)
        run([*second, "ip", "link", "set", "wire", "down"])
        (tmp_path / "cut").touch()
        nodes[0].wait_for(lambda: "rank 2: does not answer" in nodes[0].output()[1], 60)
        nodes[1].wait_for(lambda: "the link to the node of rank 0 is cut" in nodes[1].output()[1], 60)
        time.sleep(1)
        for node in nodes:
            text = node.output()[1]
            assert text.count("AbreastWarning:") == 1 and 'File "' in text, text
