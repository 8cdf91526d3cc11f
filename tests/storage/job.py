"""Jobs on the S3 server. Each is forked from this one process, which has paid for the imports, and has an empty disk.

python tests/storage/job.py NAME URL FOLDER
"""

import gc
import json
import os
import signal
import sys
import tempfile
import traceback
from pathlib import Path

import fsspec
import s3fs
import torch

import abreast
from abreast.callbacks import Callback, Checkpoint
from abreast.errors import CheckpointError
from tests.checkpoint.runs import trainer_for
from tests.reference import loss_of, make_loader, make_model, make_sgd
from tests.storage.helpers import folders, whole_steps
from tests.support.processes import wait_for

STEPS = 20


def make_heavy_model():
    """Its file is uploaded in two parts."""
    model = make_model()
    model.register_buffer("ballast", torch.arange(9 << 17, dtype=torch.float64))
    return model


def make_wide_model():
    torch.manual_seed(0)
    return make_model(torch.nn.Linear(8, 301), torch.nn.Linear(301, 302), torch.nn.Linear(302, 8))


def forked(function, *arguments):
    if pid := os.fork():
        return pid
    try:
        os.chdir(tempfile.mkdtemp(dir=sys.argv[3]))
        os.environ["TMPDIR"] = tempfile.tempdir = os.getcwd()
        function(*arguments)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    gc.collect()  # `_exit` runs no finalizer
    sys.stdout.flush()
    os._exit(0)


def exit_code(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def on_requests(listener):
    """Tells the listener of each request to the server, just before it is sent."""
    send = s3fs.S3FileSystem._call_s3

    async def call(self, method, *others, **fields):
        listener(method, fields)
        return await send(self, method, *others, **fields)

    s3fs.S3FileSystem._call_s3, s3fs.S3FileSystem.call_s3 = call, s3fs.core.sync_wrapper(call)


def say(**values):
    print(json.dumps(values), flush=True)


class Start(Callback):
    def on_fit_start(self, run):
        if run.world.is_main:
            say(start=run.step)


def train_until(url, request, key, count):
    """Is killed just before the `count`th such request about such a key."""
    seen = []

    def listen(method, fields):
        if method == request and key in fields.get("Key", ""):
            seen.append(1)
            if len(seen) == count:
                os.kill(os.getpid(), signal.SIGKILL)

    class Paced(Start):
        """Waits for each checkpoint, so that the kills come at the same steps on any machine."""

        def on_step_start(self, run):
            assert all(write.join(120) for write in run._checkpoints._writer.pending)

    on_requests(listen)
    trainer_for(url, Checkpoint(every=5, keep=1), Paced(), model=make_heavy_model()).fit(
        make_loader(), steps=STEPS, resume=True
    )


def kills(url):
    own = fsspec.url_to_fs(url, use_listings_cache=False)  # noqa: F841  # or each child would close its connections
    for moment in [
        ("upload_part", "step-00000005", 2),
        ("put_object", "step-00000010/manifest", 1),
        ("copy_object", "best/", 2),
        ("delete_object", "step-00000010/", 2),
        ("complete_multipart_upload", "step-00000020", 1),
        (None, "", 0),
    ]:
        say(code=exit_code(forked(train_until, url, *moment)), whole=whole_steps(url), folders=folders(url))


def contend(url, both):
    class Linger(Callback):
        def on_fit_start(self, run):
            wait_for(Path(sys.argv[3], "refused").exists)

    both.wait(60)
    try:
        trainer_for(url, Linger()).fit(make_loader(), steps=STEPS, resume=True)
    except CheckpointError as error:
        say(refused=str(error))
        Path(sys.argv[3], "refused").touch()


def race(url):
    from abreast.storage import claims

    claims._machine, claims.RENEWAL = lambda: [os.getpid()], 0.5  # two machines
    both = torch.multiprocessing.Barrier(2)
    assert [exit_code(pid) for pid in [forked(contend, url, both) for _ in range(2)]] == [0, 0]


def node(url, rank, nodes, steps):
    def listen(method, fields):
        if "/shards/" in fields.get("Key", "") and method in ("put_object", "get_object"):
            first, _, last = fields.get("Range", "bytes=0--1").removeprefix("bytes=").partition("-")
            requests.append((method, int(fields["Key"][-17:-12]), int(last) - int(first) + 1))

    requests = []
    on_requests(listen)
    os.environ.update(NNODES=str(nodes), NODE_RANK=str(rank), MASTER_ADDR="127.0.0.1", MASTER_PORT=sys.argv[4])
    options = {"run_dir": url, "callbacks": [Start()], "devices": 1, "strategy": "fsdp", "timeout": 120}
    trainer = abreast.Trainer(make_wide_model, make_sgd, loss_of, progress=False, seed=0, **options)
    trainer.fit(make_loader(), steps=steps, resume=True)
    say(nodes=nodes, steps=steps, rank=rank, requests=requests)
    if steps == 17:  # from the shards that both nodes have left in the store
        trainer.export(f"{url}/export")


def nodes(url):
    for count, steps in [(3, 7), (2, 12), (2, 17)]:
        assert [exit_code(pid) for pid in [forked(node, url, rank, count, steps) for rank in range(count)]] == [
            0
        ] * count


if __name__ == "__main__":
    torch.set_num_threads(1)
    make_sgd(make_model())
    abreast.Trainer, abreast.strategies.FSDP  # noqa: B018
    globals()[sys.argv[1]](sys.argv[2])
