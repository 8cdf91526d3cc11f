"""Steps that write to buffers and to frozen parameters give the plain loop's result, or a warning."""

import copy
import functools
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import abreast
from abreast import comm
from abreast.buffers import frozen
from abreast.errors import CheckpointError, SetupError
from abreast.runtime import Runtime
from tests.reference import assert_same_weights, make_model, make_sgd
from tests.strategies.together import Together
from tests.update.stateful import (
    DOUBLE,
    Moco,
    assert_exact,
    assigning,
    bank_model,
    bank_step,
    contrasting,
    distilling,
    in_place,
    make_batches,
    plain_fit,
    said,
    trainer_of,
    with_buffers,
    with_nan,
    without_grad,
)

together = Together()


def classify(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def assert_warned_once(texts, *words):
    if comm.current() is None or abreast.world().is_main:
        assert len(texts) == 1 and all(word in texts[0] for word in words), texts


# Rows


@pytest.mark.parametrize("execution", ["eager", "no-read"])
@pytest.mark.parametrize("size", [None, 3, 1])
def test_each_row_keeps_what_was_written(size, execution):
    model, batches = bank_model(), with_nan(make_batches(), 1)
    with said() as texts:
        trainer_of(model, bank_step, size, execution=execution).fit(batches, epochs=2)
    expected = plain_fit(bank_model(), bank_step, batches).state_dict()
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=1e-9, equal_nan=True)
    assert texts == []


def finite_bank(rows=20):
    model = bank_model(rows)
    model.loss.zero_()
    return model


@together
def test_rows_are_kept_across_ranks(folder):
    for size, options in (None, {}), (2, {"execution": "no-read"}), (4, {"strategy": "fsdp", "epochs": 1}):
        assert_exact(finite_bank, bank_step, size, **options)
    assert_exact(functools.partial(finite_bank, 30_000), bank_step, None, rho=0.05, val=make_batches(10))


def counting(model, batch):
    model.counts.index_add_(0, batch[1], torch.ones_like(batch[1], dtype=model.counts.dtype))
    return classify(model, batch)


def counting_samples(model, batch):
    model.counts[0] += len(batch[1])
    return classify(model, batch)


def queueing(model, batch):
    model.counts = torch.cat([batch[0][:, 0].to(model.counts.dtype), model.counts])[:3]
    return classify(model, batch)


@pytest.mark.parametrize("dtype", [torch.int64, torch.float64])
@pytest.mark.parametrize(("step", "size"), [(counting, 4), (counting, 1), (counting_samples, 4), (queueing, 4)])
def test_writes_that_do_not_add_up_get_a_warning_whose_remedy_is_exact(step, size, dtype):
    build = functools.partial(with_buffers, counts=torch.zeros(3, dtype=dtype))
    with said() as texts:
        trainer_of(build(), step, size).fit(make_batches(16), epochs=2)
    assert_warned_once(texts, "['counts']", "BatchLoss")
    assert "micro_batch_size" not in texts[0]
    assert_exact(build, lambda model, batch: abreast.BatchLoss(lambda *whole: step(model, whole), *batch), size)


@together
def test_a_clash_between_ranks_is_announced_with_and_without_reads(folder):
    for execution in "eager", "no-read":
        with said() as texts:
            model = with_buffers(counts=torch.zeros(3))
            trainer_of(model, counting, execution=execution).fit(make_batches(), epochs=1)
        assert_warned_once(texts, "['counts']")


def test_a_running_mean_stays_exact_where_some_pieces_leave_an_element_alone():
    def step(model, batch):
        rare = (batch[2] == 0).double()[:, None]
        model.mean.lerp_(torch.cat([batch[0], rare], 1).mean(0), 0.1)
        return classify(model, batch)

    model, expected = (with_buffers(mean=torch.zeros(6, **DOUBLE)) for _ in range(2))
    with said():
        trainer_of(model, step, 3).fit(make_batches(), epochs=2)
    assert_same_weights(model, plain_fit(expected, step, make_batches()))


def test_a_sample_that_is_drawn_twice_leaves_the_other_rows_exact():
    def step(model, batch):
        model.bank[batch[2]] = batch[0][:, 0]
        return classify(model, batch)

    model, ((x, y, _),) = with_buffers(bank=torch.ones(8, **DOUBLE)), make_batches(8)
    with said() as texts:
        trainer_of(model, step, 2).fit([(x, y, torch.tensor([0, 1, 2, 3, 4, 5, 6, 0]))], epochs=1)
    assert model.bank.tolist() == [((x[0, 0] + x[7, 0]) / 2).item(), *x[1:7, 0].tolist(), 1]
    assert_warned_once(texts, "['bank']")


# Momentum encoders and queues


@pytest.mark.parametrize("update", [in_place, assigning, without_grad])
@pytest.mark.parametrize("step", [distilling, contrasting])
@pytest.mark.parametrize(("size", "rho"), [(3, None), (None, 0.05), (3, 0.05)])
def test_a_momentum_encoder_moves_once_per_batch(update, step, size, rho):
    assert_exact(functools.partial(Moco, update), step, size, with_nan(make_batches(), 2), rho, epochs=3)


@pytest.mark.parametrize("size", [None, 3])
def test_a_momentum_encoder_moves_once_per_batch_without_reads(size):
    assert_exact(Moco, distilling, size, with_nan(make_batches(), 1), execution="no-read")


def test_a_momentum_encoder_that_only_the_optimizer_leaves_out():
    model, batches = Moco().requires_grad_(), make_batches()

    def step(model, batch):
        queries, keys = model(batch[0])
        return F.cross_entropy(queries, batch[1]) + (queries - keys.detach()).square().mean()

    abreast.Trainer(model, make_sgd(model.query), step, devices=1, micro_batch_size=3, progress=False).fit(batches)
    assert_same_weights(model, plain_fit(Moco(), step, batches, 1))


def test_a_momentum_encoder_that_is_not_frozen_is_announced():
    def step(model, batch):
        queries, keys = model(batch[0])
        return (queries - keys.detach()).square().mean()

    with said() as texts:
        trainer_of(Moco().requires_grad_(), step, 3).fit(make_batches(), epochs=1)
    assert_warned_once(texts, "requires_grad_(False)")


def gathering(model, batch):
    queries, keys = model(batch[0])
    loss = (queries @ model.queue.clone().T).square().mean() + F.cross_entropy(queries, batch[1])
    model.enqueue(abreast.world().all_gather(keys) if model.gathers else keys)
    return loss


@together
def test_momentum_encoders_and_queues_across_ranks(folder):
    batches = with_nan(make_batches(18), 1)  # the last batch leaves a rank idle
    assert_exact(Moco, distilling, 2, batches, rho=0.05, val=make_batches(10), epochs=3)
    assert_exact(functools.partial(Moco, assigning), contrasting, 2, batches, val=make_batches(10), epochs=3)
    assert_exact(Moco, distilling, 2, batches, execution="no-read")
    assert_exact(Moco, distilling, 2, batches, strategy="torch-ddp")
    model, expected = Moco(), Moco()
    model.gathers, expected.gathers = True, False
    with said() as texts:
        trainer_of(model, gathering).fit(batches, epochs=2)
    assert_same_weights(model, plain_fit(expected, gathering, batches))
    assert texts == []


@together
def test_a_frozen_table_keeps_each_ranks_rows(folder):
    def build():
        model = make_model()
        model.table = nn.Parameter(torch.zeros(20, **DOUBLE), requires_grad=False)
        return model

    def step(model, batch):
        model.table.data[batch[2]] += 1
        return classify(model, batch)

    assert_exact(build, step, 2, epochs=3)


@together
def test_ranks_that_agree_do_not_send_their_momentum_encoder(folder):
    labels, original = [], comm.sum_in_place
    model = Moco()
    del model.queue, model.at, model.steps
    model.steps = 0
    engine = abreast.Engine(model, make_sgd(model), distilling)
    comm.sum_in_place = lambda *args, **options: labels.append(args[2]) or original(*args, **options)
    try:
        for batch in engine.batches(make_batches(48)):
            labels.clear()
            engine.update(batch)
    finally:
        comm.sum_in_place = original
        engine.close()
    assert labels == ["gradient exchange"]
    assert_same_weights(model.key, plain_fit(Moco(), distilling, make_batches(48), 1).key)


class Masked(nn.Linear):
    def forward(self, x):
        self.weight.data.tril_()
        return super().forward(x)


@together
def test_a_write_to_a_copy_of_a_parameter_is_announced(folder):
    for options in {"strategy": "fsdp"}, {"precision": "bf16-master"}:
        with said() as texts:
            model = Moco().float()
            batches = [(x.float(), y) for x, y, _ in make_batches()]
            trainer_of(model, distilling, **options).fit(batches, epochs=1)
        assert_warned_once(texts, "sees only copies", "on_step_end")
        with said() as texts:
            trainer_of(nn.Sequential(Masked(5, 3)), classify, **options).fit(batches, steps=1)
        assert_warned_once(texts, "sees only copies", "weight * mask")


def test_writes_that_begin_late_get_a_warning_whose_remedy_is_exact():
    with said() as texts:
        trainer_of(Moco(start=7), distilling, 3).fit(make_batches(), epochs=3)
    assert_warned_once(texts, "began to write", "on_step_end")

    class Momentum(abreast.callbacks.Callback):
        def on_step_end(self, run):
            if 7 <= run.step < 9:
                for key, query in zip(run.model.key.parameters(), run.model.query.parameters(), strict=True):
                    in_place(key, query)

    with said() as texts:
        trainer_of(model := Moco(start=99), distilling, 3, callbacks=[Momentum()]).fit(make_batches(), epochs=3)
    assert_same_weights(model, plain_fit(Moco(start=7), distilling, make_batches(), 3))
    assert texts == []


def test_layers_that_the_step_freezes_by_turns_are_trained_as_ever():
    def step(model, batch):
        model.turn += 1
        model[0].requires_grad_(bool(model.turn % 2))
        return classify(model, batch)

    def build():
        model = with_buffers(turn=torch.tensor(0))
        model[0].requires_grad_(False)
        return model

    assert_exact(build, step, 3, rho=0.05, epochs=3)


def test_a_batch_loss_leaves_the_masters_of_buffers_unrounded():
    def step(model, batch):
        model.bank[batch[2]] = 1
        return abreast.BatchLoss(F.cross_entropy, model(batch[0].float()), batch[1])

    model = with_buffers(bank=torch.full((21,), 0.1), constant=torch.tensor(0.1)).float()
    trainer_of(model, step, 3, precision="bf16-master").fit(make_batches(), epochs=1)
    assert_same_weights({"": model.constant}, {"": torch.tensor(0.1)}, 0)
    assert model.bank.dtype == torch.float32 and model.bank[:20].tolist() == [1] * 20


def adapted():
    """A frozen base with a trained adapter."""
    model = make_model(nn.Linear(8, 8))
    model[1].requires_grad_(False)
    return model


def test_a_late_write_to_any_other_frozen_parameter_is_announced():
    def step(model, batch):
        model[1].weight.data *= 0.9 if abreast.position().step > 6 else 1.0
        return classify(model, batch)

    with said() as texts:
        trainer_of(adapted(), step, 3).fit(make_batches(), epochs=3)
    assert_warned_once(texts, "'1.weight' changed")


def test_a_large_frozen_base_is_never_copied_and_is_read_only_in_the_first_steps(monkeypatch):
    model, copied, read, checksum, copy = adapted(), [], [], frozen.checksum, frozen.Copy
    model[1].bias = None
    monkeypatch.setattr(frozen, "SMALL_BYTES", 100)
    monkeypatch.setattr(frozen, "checksum", lambda tensor: read.append(engine.step) or checksum(tensor))
    monkeypatch.setattr(frozen, "Copy", lambda *args: copied.append(args) or copy(*args))
    engine = abreast.Engine(model, make_sgd(model), classify, devices=1, micro_batch_size=4)
    for batch in engine.batches(make_batches(80)):
        engine.update(batch)
    assert (set(read), copied, engine._buffers.snapshot()) == (set(range(5)), [], None)


def test_a_write_that_cannot_be_taken_back_is_announced(monkeypatch):
    monkeypatch.setattr(frozen, "SMALL_BYTES", 0)
    monkeypatch.setattr(frozen, "TWIN_BYTES", 0)
    with said() as texts:
        trainer_of(Moco(), distilling, 3).fit(make_batches(), epochs=1)
    assert_warned_once(texts, "too large to copy")


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float32, torch.float64, torch.complex64])
@pytest.mark.parametrize("length", [3, 9001])
def test_a_checksum_sees_each_element_and_its_place(dtype, length):
    values = torch.zeros(length + 1, dtype=dtype)[1:]
    sums = [int(frozen.checksum(values))]
    assert sums[0] == frozen.checksum(values.clone())
    for place in (places := range(0, length, 1 if length < 9 else 30)):
        values[place] = 1
        sums.append(int(frozen.checksum(values)))
        values[place] = 0
    assert len(set(sums)) == 1 + len(places)


# Hidden state


class Carrier(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.gru = nn.GRU(3, 3, batch_first=True, **DOUBLE)
        self.register_buffer("hidden", torch.zeros(2, 5, 3, **DOUBLE))

    def forward(self, x, offset):
        rows = self.hidden[int(self.training), offset : offset + len(x)]
        out, last = self.gru(x, rows.clone()[None])
        rows.copy_(last[0].detach())
        return (out - x).square().mean()


def carry(folder, size):
    torch.manual_seed(1)
    batches = [(x,) for x in torch.randn(6, 5, 4, 3, **DOUBLE)]
    expected = plain_fit(Carrier(), lambda model, batch: model(batch[0], 0), batches[:4], val=batches[4:])

    def step(model, batch):
        return model(batch[0], abreast.position().offset)

    with said() as texts:
        trainer_of(Carrier(), step, size, run_dir=folder).fit(batches[:4], steps=2)
        trainer_of(model := Carrier(), step, 1, run_dir=folder).fit(batches[:4], batches[4:], epochs=2, resume=True)
    assert_same_weights(model, expected)
    assert texts == []


def test_a_hidden_state_with_a_row_per_sample_is_exact_and_resumes(tmp_path):
    carry(tmp_path, 2)


@together
def test_a_hidden_state_is_exact_across_ranks(folder):
    carry(folder, None)


# Buffers that appear or change their shape


class Late(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("bank", None)
        self.ready = False

    def forward(self, x, rows):
        if not self.ready and "calls" not in dict(self.named_buffers()):
            self.register_buffer("calls", torch.zeros((), **DOUBLE))
        self.ready = True
        if self.bank is None:
            self.bank = x.new_zeros(20, 5)
        self.calls += 1
        mixed = x + self.bank[rows] * self.calls
        self.bank[rows] = x
        return mixed


class Marks(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("marks", torch.zeros(2, dtype=torch.int64))

    def forward(self, rows):
        self.marks = F.pad(self.marks, (0, max(0, int(rows.max()) + 1 - len(self.marks))))
        self.marks[rows] += 1


def late_model():
    return nn.ModuleDict({"late": Late(), "marks": Marks(), "net": make_model()})


def late_step(model, batch):
    model.marks(batch[2])
    return F.cross_entropy(model.net(model.late(batch[0], batch[2])), batch[1])


def late_batch_loss(model, batch):
    model.marks(batch[2])
    return abreast.BatchLoss(F.cross_entropy, model.net(model.late(batch[0], batch[2])), batch[1])


def growing_batches():
    x, y, _ = (torch.cat(parts) for parts in zip(*make_batches(), strict=True))
    return [(x[rows], y[rows], rows) for rows in torch.arange(20).split(7)]


@pytest.mark.parametrize("step", [late_step, late_batch_loss])
@pytest.mark.parametrize(("size", "rho"), [(None, 0.05), (3, None), (3, 0.05)])
def test_buffers_that_appear_or_grow_in_the_step(step, size, rho):
    assert_exact(late_model, step, size, growing_batches(), rho)
    assert_exact(late_model, step, size, with_nan(growing_batches(), 0), rho)


def resume_grown(folder):
    trainer_of(late_model(), late_step, 3, run_dir=folder).fit(growing_batches(), steps=2)
    trainer_of(model := late_model(), late_step, 2, run_dir=folder).fit(growing_batches(), epochs=2, resume=True)
    assert_same_weights(model, plain_fit(late_model(), late_step, growing_batches()))


@together
def test_buffers_that_appear_or_grow_across_ranks(folder):
    for step in late_step, late_batch_loss:
        assert_exact(late_model, step, None, growing_batches(), rho=0.05)
        assert_exact(late_model, step, 2, with_nan(growing_batches(), 0))
    assert_exact(late_model, late_step, 2, growing_batches(), execution="no-read")
    resume_grown(folder)


def test_grown_buffers_resume_but_a_buffer_that_is_built_otherwise_is_refused(tmp_path):
    resume_grown(tmp_path)
    other = late_model()
    other.marks.marks = torch.zeros(3, dtype=torch.int64)
    with pytest.raises(CheckpointError, match=r"marks\.marks is \(20,\) in the checkpoint and \(3,\)"):
        trainer_of(other, late_step, run_dir=tmp_path).fit(growing_batches(), epochs=3, resume=True)
    assert other.late.bank is None


def test_a_buffer_that_is_registered_late_is_announced():
    def step(model, batch):
        if abreast.position().step == 6 and not hasattr(model, "extra"):
            model.register_buffer("extra", torch.zeros(1))
        return classify(model, batch)

    with said() as texts:
        trainer_of(make_model(), step, 3).fit(make_batches(), epochs=3)
    assert_warned_once(texts, "registered the buffer 'extra'")


class Table(nn.Module):
    """A cache that an attribute describes, like a rotary embedding's."""

    def __init__(self):
        super().__init__()
        self.length = 0

    def forward(self, rows):
        if rows.max() >= self.length:
            self.length = int(rows.max()) + 1
            self.register_buffer("table", torch.arange(self.length, **DOUBLE).cos(), persistent=False)
        return self.table[rows, None]


def cached(size):
    def step(model, batch):
        return F.cross_entropy(model.net(batch[0] + model.table(batch[2])), batch[1])

    def build():
        return nn.ModuleDict({"table": Table(), "net": make_model()})

    assert_exact(build, step, size, growing_batches(), val=make_batches(29))


def test_a_cache_keeps_working_with_no_warning():
    cached(3)


@together
def test_each_ranks_own_cache_keeps_working_with_no_warning(folder):
    cached(None)
    cached(1)


def with_table(values, persistent=False):
    model = make_model()
    model.register_buffer("table", values, persistent)
    return model


def centred(model, batch):
    """Its middle element is for row 0."""
    rows = batch[2]
    if model.table is None or len(model.table) <= 2 * rows.max():
        model.table = torch.arange(-rows.max(), rows.max() + 1, **DOUBLE).cos()
    return classify(model, (batch[0] + model.table[len(model.table) // 2 + rows, None], batch[1]))


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("first", [None, torch.ones(1, **DOUBLE)])
def test_tables_of_different_shapes_are_not_mixed(first, persistent):
    assert_exact(lambda: with_table(copy.deepcopy(first), persistent), centred, 3, growing_batches())


def filling(model, batch):
    if (length := int(batch[2].max()) + 1) > model.length:
        model.table[:length], model.length = torch.arange(length).cos(), length
    return classify(model, (batch[0] + model.table[batch[2], None], batch[1]))


def unfilled():
    model = with_table(torch.zeros(20, **DOUBLE))
    model.length = 0
    return model


@pytest.mark.parametrize(("size", "options"), [(3, {}), (None, {"rho": 0.05}), (3, {"execution": "no-read"})])
def test_a_cache_that_is_filled_in_place_stays_filled(size, options):
    assert_exact(unfilled, filling, size, with_nan(make_batches(), 0), **options)


def test_a_count_of_calls_does_not_make_a_buffer_a_cache():
    def step(model, batch):
        model.length += 1
        model.table += 0.1
        return classify(model, (batch[0] + model.table[0], batch[1]))

    with said():
        trainer_of(model := unfilled(), step, 3).fit(make_batches(), epochs=2)
    assert_same_weights(model, plain_fit(unfilled(), step, make_batches()))


def loading_teacher(outside):
    """Its teacher is loaded on first use, under a flag of the model's or a set in a closure."""
    done = set()

    def step(model, batch):
        if id(model) not in done if outside else not getattr(model, "ready", False):
            model.key.load_state_dict({key: 2 * value for key, value in model.query.state_dict().items()})
            done.add(id(model)) if outside else setattr(model, "ready", True)
        return distilling(model, batch)

    return step


@pytest.mark.parametrize("outside", [False, True])
@pytest.mark.parametrize("execution", ["eager", "no-read"])
def test_a_flag_is_taken_back_with_the_set_up_that_it_records(outside, execution):
    assert_exact(Moco, loading_teacher(outside), 3, with_nan(make_batches(), 0), execution=execution)


@pytest.mark.parametrize("persistent", [False, True])
def test_a_cache_whose_size_is_recorded_elsewhere_grows_at_any_time(persistent):
    lengths = {}

    def step(model, batch):
        if (length := 2 * int(batch[2].max()) + 2) > lengths.get(id(model), 0):
            model.table, lengths[id(model)] = torch.arange(length, **DOUBLE).cos(), length
        return classify(model, (batch[0] + model.table[batch[2], None], batch[1]))

    batches = growing_batches()[:1] * 6 + growing_batches()
    assert_exact(lambda: with_table(torch.zeros(0, **DOUBLE), persistent), step, 3, batches, epochs=1)


@together
def test_caches_and_flags_across_ranks(folder):
    assert_exact(unfilled, filling, 2)
    assert_exact(Moco, loading_teacher(False), 2, epochs=1)
    model, expected, batches = *(with_table(torch.ones(1, **DOUBLE)) for _ in range(2)), growing_batches()
    for _ in range(2):  # the second finds tables of different sizes
        trainer_of(model, centred).fit(batches, epochs=1)
        plain_fit(expected, centred, batches, 1)
    assert_same_weights(model, expected)


def test_scratch_space_gets_no_warning_but_state_in_a_cache_does():
    def scratching(model, batch):
        model.table = 2 * batch[0]
        return classify(model, (model.table, batch[1]))

    def remembering(model, batch):
        model.table = torch.cat([model.table, batch[0][:, 0]])
        return classify(model, (batch[0] + model.table.mean(), batch[1]))

    assert_exact(lambda: with_table(torch.zeros(0, **DOUBLE)), scratching, 3)
    with said() as texts:
        trainer_of(with_table(torch.zeros(0, **DOUBLE)), remembering, 3).fit(make_batches(), epochs=1)
    assert_warned_once(texts, "reads model.table")


def test_a_frozen_embedding_with_max_norm_is_exact():
    def build():
        table = nn.Embedding.from_pretrained(torch.arange(35, **DOUBLE).view(7, 5), max_norm=1.0)
        return nn.ModuleDict({"net": make_model(), "table": table})

    assert_exact(build, lambda model, batch: classify(model.net, (model.table(batch[2] % 7), batch[1])), 3)


def test_a_target_network_that_is_made_on_first_use():
    def step(model, batch, scale=1.0):
        if not hasattr(model, "key"):
            model.key = copy.deepcopy(model.query).requires_grad_(False)
            model.key[0].weight.data *= scale
        return distilling(model, batch)

    def build():
        model = Moco()
        del model.key
        return model

    assert_exact(build, step, 3)
    with said() as texts:
        trainer_of(build(), functools.partial(step, scale=2.0), 3).fit(make_batches(), epochs=1)
    assert_warned_once(texts, "makes the frozen parameter 'key.0.weight'")


def quantised():
    quantization = pytest.importorskip("torch.ao.quantization")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = nn.Sequential(quantization.QuantStub(), *make_model(dtype=torch.float32))
        model.qconfig = quantization.get_default_qat_qconfig("x86")
        return quantization.prepare_qat(model.train())


def single_batches():
    return [(x.float(), y) for x, y, _ in make_batches()]


def test_quantisation_aware_training_is_the_plain_loop_and_resumes(tmp_path):
    trainer_of(quantised(), classify, run_dir=tmp_path).fit(single_batches(), steps=2)
    trainer_of(model := quantised(), classify, run_dir=tmp_path).fit(single_batches(), epochs=2, resume=True)
    assert_same_weights(model, plain_fit(quantised(), classify, single_batches()), 1e-5)


@together
def test_observers_see_the_whole_batchs_range_on_any_process_count(folder):
    model, alone, val = quantised(), quantised(), single_batches()[:1]
    with said() as texts:
        trainer_of(model, classify, 3).fit(single_batches(), val, epochs=2)
    with comm.using(comm.alone(torch.device("cpu"))):
        trainer_of(alone, classify, 3).fit(single_batches(), val, epochs=2)
    assert_same_weights(model, alone, 1e-5)
    assert texts == []
    expected = plain_fit(quantised(), classify, single_batches(), val=val)
    observers = [each[0].activation_post_process.activation_post_process for each in (model, expected)]
    assert_same_weights(*observers, 1e-6)
    with said() as texts:
        trainer_of(quantised(), classify).fit(single_batches(), steps=1)
    assert_warned_once(texts, "quantises each piece", "micro_batch_size")


class Grow(abreast.callbacks.Callback):
    def on_step_end(self, run):
        if run.step == 3:
            grow(run.model)


def grow(model):
    for parameter in model[2].parameters():
        parameter.grad, parameter.data = None, torch.cat([parameter.data, parameter.data[:1]])


def fit_growing(model, **options):
    optimizer = make_sgd(model, momentum=0)
    abreast.Trainer(model, optimizer, classify, callbacks=[Grow()], progress=False, **options).fit(
        make_batches(), epochs=2
    )


def test_grown_parameters_and_new_buffers_come_back_from_workers():
    def step(model, batch):
        if not hasattr(model, "extra"):
            model.register_buffer("extra", torch.ones(2))
        return classify(model, batch)

    model, expected = make_model(), make_model()
    optimizer = make_sgd(expected, momentum=0)
    for number, batch in enumerate(make_batches() * 2, 1):
        optimizer.zero_grad()
        step(expected, batch).backward()
        optimizer.step()
        if number == 3:
            grow(expected)
    options = {"callbacks": [Grow()], "devices": 2, "progress": False}
    abreast.Trainer(model, make_sgd(model, momentum=0), step, **options).fit(make_batches(), epochs=2)
    assert_same_weights(model, expected)


@together
def test_torch_ddp_refuses_a_parameter_that_grows(folder):
    with pytest.raises(SetupError, match="changed its shape"):
        fit_growing(make_model(), strategy="torch-ddp")


# The flags of the gradient exchange


@pytest.mark.parametrize("ranks", [4096, 1 << 24])
def test_the_exchange_tells_used_gradients_from_unused_on_any_number_of_ranks(ranks, monkeypatch):
    """This process stands for so many equal ranks, whose sums are in float32."""

    class Many:
        size, device = ranks, torch.device("cpu")

    model = make_model()
    model.unused = nn.Parameter(torch.ones(2, **DOUBLE))
    engine, parameters = abreast.Engine(model, make_sgd(model), classify, devices=1), list(model.parameters())
    strategy = engine._strategy
    strategy.group, strategy.runtime = Many(), Runtime(engine.world, True)
    strategy.runtime.sum_dtype, strategy.reuses_gradients = torch.float32, True
    monkeypatch.setattr(comm, "summable", lambda _, count, dtype: torch.zeros(count, dtype=dtype))
    monkeypatch.setattr(comm, "sum_in_place", lambda _, flats, label: [flat.mul_(ranks) for flat in flats])
    strategy.prepare(parameters)
    classify(model, make_batches()[0]).backward()
    expected = [None if parameter.grad is None else parameter.grad * ranks for parameter in parameters]
    strategy.reduce(parameters, [1.0])
    torch.testing.assert_close([parameter.grad for parameter in parameters], expected)
