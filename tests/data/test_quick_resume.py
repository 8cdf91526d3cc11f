"""A shuffled Hugging Face stream that goes on from its state."""

import pytest
import torch
from torch.utils.data import DataLoader

import abreast
from abreast.data import Batches, QuickResume, Sharded
from abreast.errors import DataError
from tests.data.support import open_feed, read
from tests.emergency.faults import quietly

datasets = pytest.importorskip("datasets")

SAMPLES, BUFFER, STOP = 120, 8, 20


def stream():
    def rows(shards):
        for shard in shards:
            yield from ({"id": number} for number in range(shard, SAMPLES, 4))

    return datasets.IterableDataset.from_generator(rows, gen_kwargs={"shards": [0, 1, 2, 3]})


def loader(workers=0, epoch=0, loaded=None):
    def load(row):
        if loaded is not None:
            loaded.append(row["id"])
        return row

    shuffled = stream().shuffle(seed=0, buffer_size=BUFFER).map(load)
    shuffled.set_epoch(epoch)
    return DataLoader(shuffled, 4, num_workers=workers)


def ids(batches):
    return [number for batch in batches for number in batch["id"].tolist()]


def fit(run_dir, data, ranks=1, **goal):
    """The samples that were trained on, and the warnings."""
    model, seen = torch.nn.Linear(1, 1), []

    def step(model, batch):
        seen.extend(batch["id"].tolist())
        return model(batch["id"].float()[:, None]).mean()

    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    layout = {"devices": ["cpu"] * ranks, "strategy": "dp" if ranks > 1 else "ddp"}  # threads share `seen`
    trainer = abreast.Trainer(model, optimizer, step, run_dir=run_dir, progress=False, **layout)
    return seen, quietly(trainer.fit, data, resume=True, **goal)[1]


def test_it_goes_on_as_the_stream_does_from_its_own_state_and_reads_nothing_again(tmp_path):
    own, loaded = loader(), []
    first = ids(batch for _, batch in zip(range(STOP), own, strict=False))
    again = loader()
    again.dataset.load_state_dict(own.dataset.state_dict())
    rest = ids(again)
    assert fit(tmp_path, QuickResume(loader()), steps=STOP) == (first, [])
    seen, (warning,) = fit(tmp_path, QuickResume(loader(loaded=loaded)), epochs=1)
    assert seen == loaded == rest
    assert "at batch 20 of epoch 0" in warning and f"up to about {BUFFER})" in warning
    assert 0 < SAMPLES - len({*first, *rest}) <= BUFFER
    assert fit(tmp_path, QuickResume(loader()), epochs=2) == (ids(loader(epoch=1)), [])


def test_it_skips_the_same_samples_on_two_ranks(tmp_path):
    seen = []
    for ranks in (1, 2):
        fit(tmp_path / f"{ranks}", QuickResume(loader()), steps=STOP)
        seen.append(sorted(fit(tmp_path / f"{ranks}", QuickResume(loader()), ranks, epochs=1)[0]))
    assert seen[0] == seen[1] and 0 < len(seen[0]) < SAMPLES - 4 * STOP


def test_each_loader_worker_skips_its_own_buffer(tmp_path):
    first, _ = fit(tmp_path, QuickResume(loader(workers=2)), steps=STOP)
    rest, (warning,) = fit(tmp_path, QuickResume(loader(workers=2)), epochs=1)
    assert "in each loader worker" in warning
    assert len({*first, *rest}) == len(first + rest) and BUFFER <= SAMPLES - len(first + rest) <= 2 * BUFFER


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [(QuickResume, lambda data: data, "goes on without"), (lambda data: data, QuickResume, "no state of its stream")],
)
def test_unless_both_runs_ask_for_it_the_stream_is_read_again(tmp_path, before, after, message):
    first, _ = fit(tmp_path, before(loader()), steps=STOP)
    rest, (warning,) = fit(tmp_path, after(loader()), epochs=1)
    assert first + rest == ids(loader()) and message in warning


def test_it_goes_inside_or_around_the_other_wrappers():
    def size(batch):
        return len(batch["id"])

    for data in (QuickResume(Batches(loader(), size=size)), Sharded(lambda world: QuickResume(loader()))):
        with open_feed(data) as feed:
            read(feed)
            assert feed.state_dict()["shards"][0][0]["count"] == SAMPLES // 4


def test_data_with_no_shuffle_buffer_is_refused(tmp_path):
    for data in (DataLoader(stream(), 4), [{"id": torch.arange(4)}]):
        with pytest.raises(DataError, match="has no shuffle buffer"):
            fit(tmp_path, QuickResume(data), steps=1)
