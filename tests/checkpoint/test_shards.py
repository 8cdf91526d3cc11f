"""Sharded checkpoints of a real FSDP2 model on three processes, and ranks that must agree about a folder."""

import os
import shutil
import warnings

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

import abreast
from abreast.callbacks import EarlyStopping
from abreast.checkpoint import reading
from abreast.checkpoint.reading import read
from abreast.cli import main
from abreast.errors import CheckpointError
from abreast.tree import map_tensors
from tests.checkpoint.helpers import assert_identical, fill, listing, newest, save, snapshot, truncate, write
from tests.checkpoint.runs import At, assert_same_run, rich_run, stop
from tests.reference import make_loader, make_model, make_sgd, plain_loop


def connect(root):
    world = abreast.world()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store = dist.FileStore(str(root / "store"), world.size)
    dist.init_process_group("gloo", store=store, rank=world.rank, world_size=world.size)
    return world


def sharded_snapshot(step):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    model = make_model(torch.nn.BatchNorm1d(8), torch.nn.PReLU())  # PReLU's one weight leaves ranks with nothing
    fully_shard(model, mesh=mesh)
    plain_loop(model, optimizer := make_sgd(model), make_loader(8))
    grid = torch.arange(20.0).reshape(4, 5)
    state = {"optimizer": optimizer.state_dict(), "note": {1: "plain"}}
    state["others"] = [distribute_tensor(grid, mesh, [placement]) for placement in (Shard(1), Replicate())]
    live = snapshot(step, dict(model.state_dict()), state)
    return live, map_tensors(lambda tensor: tensor.full_tensor() if isinstance(tensor, DTensor) else tensor, live)


def refusal(work):
    with pytest.raises(CheckpointError) as caught:
        work()
    return str(caught.value)


def cases(root):
    world, found = connect(root), {}
    live, found["whole"] = sharded_snapshot(2)
    for step in (0, 1, 2):
        save(root / "run é", live | {"step": step}, keep=2, world=world)
    found["in memory"] = newest(root / "run é", world)
    reading.LARGE = 0
    found["through a file"] = map_tensors(torch.clone, newest(root / "run é", world))

    own = root / f"node-{world.rank}"
    found["unshared"] = refusal(lambda: save(own, live, world=world))
    save(own, snapshot(7), world=world)
    found["plain unshared"] = map_tensors(torch.clone, newest(own, world))
    found["unstorable"] = refusal(lambda: save(own, snapshot(8, state={"f": print}), world=world))
    dist.destroy_process_group()
    return found


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("shards")
    ranks = abreast.launch(cases, root, devices=3, timeout=200)
    return root / "run é", ranks


def test_shards_come_back_whole_on_one_process_and_on_three(saved):
    run, ranks = saved
    assert listing(run) == ["step-00000001", "step-00000002"]
    assert_identical(read(run / "checkpoints" / "step-00000002"), ranks[0]["whole"])
    for found in ranks:
        assert_identical(found["in memory"], ranks[0]["whole"])
        assert_identical(found["through a file"], ranks[0]["whole"])


def test_each_rank_writes_its_own_part_once_and_nothing_is_a_pickle(saved):
    path = saved[0] / "checkpoints" / "step-00000002"
    files = sorted(str(file.relative_to(path)) for file in path.rglob("*") if file.is_file())
    shards = [f"shards/rank-0000{rank}.safetensors" for rank in range(3)]
    assert files == ["manifest.json", *shards, "state.json", "state.safetensors"]
    parts = [load_file(path / name) for name in shards]
    assert [len(part["0.weight"]) for part in parts] == [3, 3, 2]
    assert sum("state/others/1" in part for part in parts) == 1


def test_torch_distributed_checkpoint_reads_the_shards(saved):
    import torch.distributed.checkpoint as dcp

    expected = saved[1][0]["whole"]["weights"]
    weights = {key: torch.zeros_like(value) for key, value in expected.items()}
    reader = dcp.HuggingFaceStorageReader(str(saved[0] / "checkpoints" / "step-00000002" / "shards"))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that there is no process group
        dcp.load(weights, storage_reader=reader, no_dist=True)
    assert_identical(weights, expected)


def test_nodes_without_a_shared_folder_get_a_plain_checkpoint_from_rank_0_and_are_refused_a_sharded_one(saved):
    for found in saved[1]:
        assert "rank 1 does not see" in found["unshared"]
        assert_identical(found["plain unshared"], snapshot(7))


def test_state_that_rank_0_cannot_store_is_an_error_on_every_rank(saved):
    assert all("state['f']" in found["unstorable"] for found in saved[1])


def test_the_commands_join_shards_and_notice_a_damaged_one(saved, tmp_path, capsys):
    run, ranks = saved
    assert main(["inspect", str(run)]) == 0
    assert "sharded over 3 ranks" in capsys.readouterr().out
    assert main(["export", str(run), str(tmp_path / "w.safetensors")]) == 0
    assert main(["export", str(run), str(tmp_path / "w.pt")]) == 0
    for weights in (load_file(tmp_path / "w.safetensors"), torch.load(tmp_path / "w.pt", weights_only=True)):
        assert_identical(dict(sorted(weights.items())), dict(sorted(ranks[0]["whole"]["weights"].items())))
    copy = shutil.copytree(run / "checkpoints" / "step-00000002", tmp_path / "copy")
    truncate(copy / "shards" / "rank-00002.safetensors")
    assert main(["inspect", str(copy)]) == 1
    assert "shards/rank-00002.safetensors has" in capsys.readouterr().err


def filling_up(root, disk):
    world = connect(root)
    live, _ = sharded_snapshot(1)
    save(disk, live, keep=1, world=world)
    outcomes = []
    for pages in range(7):  # two shards, a receipt, two files of state and the manifest
        ballast = world.on_main(fill, disk, pages * os.sysconf("SC_PAGE_SIZE"))
        outcomes.append((write(disk, live | {"step": 2}, keep=1, world=world).failure, world.on_main(listing, disk)))
        world.on_main(ballast.unlink)
    dist.destroy_process_group()
    return outcomes


def test_a_disk_that_fills_under_any_rank_fails_the_write_on_all_and_keeps_the_last_checkpoint(tmp_path, small_disk):
    first, second = abreast.launch(filling_up, tmp_path, small_disk, devices=2, timeout=200)
    assert first == second and first[0][0] and first[-1] == (None, ["step-00000002"])
    for failure, names in first:
        assert failure is None or ("No space left" in failure and names == ["step-00000001"])


def test_a_run_moves_into_shards_between_process_counts_and_out_again(tmp_path):
    def fit(run_dir, *callbacks, **options):
        return rich_run(run_dir, EarlyStopping(patience=9, restore_best=True), *callbacks, **options)

    fit(tmp_path, At(2, stop))
    fit(tmp_path, At(5, stop), devices=["cpu"] * 2, strategy="fsdp")
    fit(tmp_path, At(10, stop), devices=["cpu"] * 3, strategy="fsdp")
    assert len(list(tmp_path.glob("checkpoints/step-00000010/shards/*"))) == 3
    assert_same_run(fit(tmp_path), fit(None), 1e-9)
