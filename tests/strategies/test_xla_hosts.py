"""Two hosts with two XLA cores each. The CPU device has no links between hosts, so tensors go over the network."""

import json
import shlex

import pytest
import torch

import abreast
from tests.reference import assert_same_weights, loss_of, make_loader, make_model, make_sgd, plain_loop
from tests.strategies import on_xla
from tests.support import processes
from tests.support.backends import require

pytestmark = pytest.mark.backend


class Places(abreast.callbacks.Callback):
    def __init__(self, folder):
        self.folder = folder

    def on_fit_end(self, run):
        world = run.world
        place = [world.size, world.node_rank, world.local_rank, str(world.device)]
        (self.folder / f"rank{world.rank}.json").write_text(json.dumps(place))


def on_one_host(folder):
    model = make_model()
    options = {"devices": "xla", "nodes": 2, "callbacks": [Places(folder)], "progress": False}
    abreast.Trainer(model, make_sgd(model), loss_of, **options).fit(make_loader(19), epochs=2)
    torch.save(model.state_dict(), folder / "weights.pt")


def test_two_hosts_equal_the_plain_loop(tmp_path):
    require("xla", "netns")
    folders = [tmp_path / "first", tmp_path / "second"]
    for folder in folders:
        folder.mkdir()
    first, second = (shlex.join(map(str, on_xla.command(on_one_host, folder))) for folder in folders)
    both = f"NODE_RANK=1 {second} & NODE_RANK=0 {first} && wait $!"
    environment = {**on_xla.environment(cores=2), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 29500}
    processes.run(["sh", "-c", both], env=environment, isolated=True, timeout=220)

    expected = make_model()
    plain_loop(expected, make_sgd(expected), make_loader(19), 2)
    for node, folder in enumerate(folders):
        assert_same_weights(torch.load(folder / "weights.pt"), expected)
        for core in range(2):
            assert json.loads((folder / f"rank{2 * node + core}.json").read_text()) == [4, node, core, f"xla:{core}"]
