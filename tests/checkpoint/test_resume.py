"""A run that is interrupted, anywhere and anyhow, ends as the unbroken one does."""

import functools
import json
import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import abreast
from abreast.callbacks import Callback, Checkpoint
from abreast.errors import AbreastError, AbreastWarning, CheckpointError
from tests.checkpoint.helpers import listing, saved_steps, truncate
from tests.checkpoint.runs import At, Augmented, assert_same_run, crash, rich_run, stop, trainer_for
from tests.reference import assert_same_weights, make_data, make_loader, make_model, make_sgd, plain_loop
from tests.support.processes import run

STEPS = range(1, 12)


@functools.cache
def unbroken():
    return rich_run(None)


def forks(run_dir, steps=STEPS):
    """For each step, a folder as a job that was killed just after saving it would leave."""
    folders = [run_dir.with_name(f"{run_dir.name}-{number}") for number in steps]
    for number, folder in zip(steps, folders, strict=True):
        name = f"checkpoints/step-{number:08d}"
        shutil.copytree(run_dir / name, folder / name)
    return folders


def resume_each(folders, **options):
    torch.manual_seed(123)  # the checkpoint's seed must win
    return [rich_run(folder, Checkpoint(every=100, best=False), seed=None, **options) for folder in folders]


def test_a_new_process_resumes_from_every_step_to_the_same_bits(tmp_path):
    assert_same_run(rich_run(tmp_path / "killed", Checkpoint(every=1, keep=None)), unbroken())
    folders = forks(tmp_path / "killed")
    for number in STEPS:
        rich_run(tmp_path / f"stopped-{number}", At(number, stop))
        rich_run(tmp_path / f"paused-{number}", fit={"steps": number})
        folders += [tmp_path / f"stopped-{number}", tmp_path / f"paused-{number}"]
        assert saved_steps(folders[-1])[-1] == saved_steps(folders[-2])[-1] == number
    run([sys.executable, "-c", RESUMER, tmp_path / "results.pt", *folders], timeout=200)
    assert_same_run(torch.load(tmp_path / "results.pt"), [unbroken()] * len(folders))


RESUMER = """
import sys, torch
from tests.checkpoint.test_resume import resume_each
torch.set_num_threads(1)
torch.save(resume_each(sys.argv[2:]), sys.argv[1])
"""


def kill_at_every_step_and_resume(root):
    whole = rich_run(root / "run", Checkpoint(every=1, keep=None), devices="auto")
    return whole, resume_each(abreast.world().on_main(forks, root / "run"), devices="auto")


def test_two_processes_resume_from_every_step_to_the_same_bits(tmp_path):
    for whole, resumed in abreast.launch(kill_at_every_step_and_resume, tmp_path, devices=2):
        assert_same_run(whole, unbroken(), 1e-9)
        assert_same_run(resumed, [whole] * len(STEPS))


def test_two_processes_then_three_then_one_in_a_folder_with_spaces_and_accents(tmp_path):
    run_dir = tmp_path / "mes essais" / "été [1]"
    rich_run(run_dir, At(2, stop), devices=["cpu"] * 2)
    rich_run(run_dir, At(7, stop), devices=["cpu"] * 3)
    assert_same_run(rich_run(run_dir), unbroken(), 1e-9)


def test_a_resumed_run_equals_the_plain_loop(tmp_path):
    with pytest.raises(ZeroDivisionError):
        trainer_for(tmp_path, Checkpoint(every=3), At(8, crash)).fit(make_loader(), epochs=3)
    trainer, model = trainer_for(tmp_path, model=make_model(seed=9)), make_model()
    trainer.fit(make_loader(), epochs=3, resume=True)
    plain_loop(model, make_sgd(model), make_loader(), epochs=3)
    assert_same_weights(trainer.model, model)


def test_what_was_skipped_is_not_loaded(tmp_path):
    rich_run(tmp_path, At(11, stop))
    data = Augmented()
    rich_run(tmp_path, train=DataLoader(data, batch_size=6, shuffle=True))
    assert len(data.loaded) == 4


def test_after_a_damaged_checkpoint_the_run_redoes_those_steps_and_logs_each_once(tmp_path):
    rich_run(tmp_path, Checkpoint(every=2, keep=2, best=False), At(6, stop))
    truncate(tmp_path / "checkpoints" / "step-00000006" / "state.safetensors")
    with pytest.warns(AbreastWarning, match="step-00000006 is damaged.*resumes from step-00000004"):
        assert_same_run(rich_run(tmp_path, Checkpoint(every=2, keep=None, best=False)), unbroken())
    assert saved_steps(tmp_path) == [4, 6, 8, 10, 12]
    records = map(json.loads, (tmp_path / "log.jsonl").read_text().splitlines())
    assert [record["step"] for record in records if record["kind"] == "step"] == [*range(1, 13)]


def test_the_loss_scale_goes_on_where_it_was(tmp_path):
    options = {"precision": "fp16", "dtype": torch.float32}
    whole = rich_run(tmp_path / "run", Checkpoint(every=1, keep=None), **options)
    records = map(json.loads, (tmp_path / "run" / "log.jsonl").read_text().splitlines())
    assert len({record["values"]["loss_scale"] for record in records if record["kind"] == "step"}) > 1
    assert_same_run(resume_each(forks(tmp_path / "run", [1, 5, 8]), **options), [whole] * 3)


class Stream(IterableDataset):
    def __init__(self):
        self.data, self.start, self.next = Augmented(24), 0, 0

    def __iter__(self):
        start, self.start = self.start, 0
        for index in range(start, len(self.data)):
            self.next = index + 1
            yield self.data[index]


class StatefulStream(Stream):
    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.start = state["next"]


def torchdata_loader():
    return pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader(StatefulStream(), batch_size=6)


def hugging_face_loader():
    x, y = make_data(24).tensors
    rows = pytest.importorskip("datasets").Dataset.from_dict({"x": x.tolist(), "y": y.tolist()})
    return DataLoader(rows.to_iterable_dataset(num_shards=2), batch_size=6, collate_fn=from_rows)


def from_rows(rows):
    return torch.tensor([row["x"] for row in rows], dtype=torch.float64), torch.tensor([row["y"] for row in rows])


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(lambda: DataLoader(Stream(), batch_size=6), id="replayed"),
        pytest.param(lambda: DataLoader(StatefulStream(), batch_size=6), id="stateful"),
        pytest.param(torchdata_loader, id="torchdata"),
        pytest.param(hugging_face_loader, id="datasets", marks=pytest.mark.backend),
    ],
)
def test_a_stream_resumes_from_every_step(tmp_path, make):
    whole = rich_run(tmp_path / "run", Checkpoint(every=1, keep=None), train=make())
    folders = forks(tmp_path / "run", range(1, 9))
    with pytest.raises(ZeroDivisionError):  # saved after its last batch, and never again at the epoch's end
        rich_run(tmp_path / "last", Checkpoint(every=4), CrashAtEpochEnd(), train=make())
    for folder in [*folders, tmp_path / "last"]:
        assert_same_run(resume_each([folder], train=make()), [whole])


class CrashAtEpochEnd(Callback):
    def on_epoch_end(self, run):
        crash(run)


def test_a_stream_with_a_state_is_not_replayed(tmp_path):
    rich_run(tmp_path, At(11, stop), train=DataLoader(StatefulStream(), batch_size=6))
    rich_run(tmp_path, train=DataLoader(stream := StatefulStream(), batch_size=6))
    assert stream.data.loaded == [*range(18, 24)]


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def forward(self, x):
        self.seen.add(abreast.position().step)
        return x

    def get_extra_state(self):
        return self.seen

    def set_extra_state(self, state):
        self.seen = set(state)


def test_a_users_object_and_a_modules_extra_state_come_back(tmp_path):
    other = nn.Linear(2, 2)
    trainer_for(tmp_path, model=make_model(Counting()), stateful={"teacher": other}).fit(make_loader(), steps=2)
    model, again = make_model(Counting()), nn.Linear(2, 2)
    trainer_for(tmp_path, model=model, stateful={"teacher": again}).fit(make_loader(), steps=3, resume=True)
    assert model[1].seen == {0, 1, 2}
    assert_same_weights(again, other, 0)


@pytest.mark.parametrize(
    ("change", "difference"),
    [
        ({"model": make_model(nn.Linear(8, 8))}, r"another model.*Only in the model: 1\.weight"),
        ({"data": make_loader(batch_size=4)}, r"batch size\D+8\D+4"),
        ({"data": make_loader(36)}, r"dataset length\D+37\D+36"),
        ({"seed": 2}, "seed is 1"),
        ({"stateful": {"new": nn.Identity()}}, "new"),
    ],
)
def test_a_checkpoint_of_another_run_is_refused_with_the_difference_and_stays(tmp_path, change, difference):
    trainer_for(tmp_path, seed=1).fit(make_loader(), steps=7)
    before, options = (listing(tmp_path), (tmp_path / "log.jsonl").read_bytes()), {"data": make_loader()} | change
    data = options.pop("data")
    with pytest.raises(AbreastError, match=f"(?s){difference}"):
        trainer_for(tmp_path, **options).fit(data, steps=9, resume=True)
    assert (listing(tmp_path), (tmp_path / "log.jsonl").read_bytes()) == before


def test_a_fresh_fit_leaves_an_earlier_run_alone_but_a_second_call_goes_on(tmp_path):
    first = trainer_for(tmp_path)
    first.fit(make_loader(), epochs=1)
    with pytest.raises(CheckpointError, match=r"earlier run.*resume=True"):
        trainer_for(tmp_path).fit(make_loader(), epochs=2)
    first.fit(make_loader(), epochs=2)
    assert saved_steps(tmp_path) == [5, 10]


def test_a_second_job_is_refused_and_does_not_disturb_the_first(tmp_path):
    def intrude(_):
        with pytest.raises(CheckpointError, match="is in use"):
            trainer_for(tmp_path).fit(make_loader(), epochs=2, resume=True)
        (tmp_path / "refused").touch()

    trainer_for(tmp_path, At(2, intrude)).fit(make_loader(), epochs=1)
    assert (tmp_path / "refused").exists() and saved_steps(tmp_path) == [5]


class Outer(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        self.module = make_model(seed=seed)

    def forward(self, x):
        return self.module(x)


def compiled_child(model):
    model.module = torch.compile(model.module, backend="eager")
    return model


@pytest.mark.parametrize(
    "wrap", [lambda model: torch.compile(model, backend="eager"), nn.DataParallel, compiled_child, lambda model: model]
)
def test_a_wrapped_model_with_a_child_called_module_saves_plain_keys_and_resumes_unwrapped(tmp_path, wrap):
    with torch.compiler.set_stance("force_eager"):  # the keys are the point, and tracing takes seconds
        trainer_for(tmp_path, model=wrap(Outer())).fit(make_loader(), epochs=1)
    expected, loaded, resumed = Outer(), Outer(seed=1), Outer(seed=2)
    loaded.load_state_dict(load_file(tmp_path / "checkpoints/step-00000005/weights.safetensors"), strict=True)
    plain_loop(expected, optimizer := make_sgd(expected), make_loader())
    assert_same_weights(loaded, expected)
    trainer_for(tmp_path, model=resumed).fit(make_loader(), epochs=2, resume=True)
    plain_loop(expected, optimizer, make_loader())
    assert_same_weights(resumed, expected)


def asking(root):
    saver = Checkpoint(every=100, keep=None)
    result = rich_run(root, saver, At(2, lambda run: run.save(), rank=0), At(6, stop, rank=2), devices="auto")
    return result["diary"][-1][0]


def test_all_ranks_follow_when_only_rank_0_saves_and_only_rank_2_stops(tmp_path):
    assert abreast.launch(asking, tmp_path, devices=3) == [6, 6, 6]
    assert saved_steps(tmp_path) == [2, 6]


def test_replicas_that_drift_apart_are_named_and_not_saved(tmp_path):
    nudge = At(7, lambda run: run.model[2].bias.data.add_(1e-6), rank=1)
    with pytest.raises(AbreastError, match=r"drifted apart.*'2\.bias'.*rank 1"):
        trainer_for(tmp_path, nudge, devices=["cpu"] * 2).fit(make_loader(), epochs=3)
    assert 10 not in saved_steps(tmp_path)
