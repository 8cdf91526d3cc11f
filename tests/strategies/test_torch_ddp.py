import contextlib
import sys
import warnings

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

import abreast
from abreast.errors import AbreastWarning, CollectiveError, SetupError
from abreast.strategies import TorchDDP
from tests.reference import assert_same_weights, loss_of, make_loader, make_model, make_sgd, plain_loop
from tests.strategies import awkward
from tests.strategies.awkward import assert_parity, make_net, trainer_of
from tests.strategies.together import Together
from tests.support.processes import Job, write_script

together = Together()


@pytest.mark.parametrize("case", [together.add(c.__name__, c, TorchDDP(bucket_cap_mb=1e-4)) for c in awkward.CASES])
def test_awkward_steps(case, tmp_path_factory):
    together.check(case, tmp_path_factory)


@together
def test_the_wrappers_options_change_no_result(folder):
    for option in ("find_unused_parameters", "gradient_as_bucket_view", "static_graph", "init_sync"):
        awkward.another_head_on_each_rank_and_one_never_used(TorchDDP(**{option: True}))
        assert_parity(TorchDDP(**{option: True}), loss_of, micro_batch_size=1)


@together
def test_a_hook_sees_each_bucket_once_a_step_and_during_backward(folder):
    events = []

    def hook(state, bucket):
        state.append("last" if bucket.is_last() else "bucket")
        return default_hooks.allreduce_hook(None, bucket)

    def step(model, batch):
        features = model[0](batch[0])
        features.register_hook(lambda _: events.append("first layer"))
        return loss_of(model[1:], (features, batch[1]))

    model, strategy = make_model(), TorchDDP(hook=hook, hook_state=events, bucket_cap_mb=1e-6)
    trainer_of(model, make_sgd(model), step, strategy, micro_batch_size=1).fit(make_loader(12, 6))
    assert events == ["first layer", "bucket", "bucket", "first layer", "bucket", "last"] * 2


@together
def test_compression_comes_close_and_says_that_it_is_not_exact(folder):
    state = powerSGD_hook.PowerSGDState(None, 4, start_powerSGD_iter=2, min_compression_rate=0.1)
    for strategy in (
        TorchDDP(hook=default_hooks.fp16_compress_hook),
        TorchDDP(hook=powerSGD_hook.powerSGD_hook, hook_state=state),
    ):
        model, expected = make_model(dtype=torch.float32), make_model(dtype=torch.float32)
        loader = make_loader(dtype=torch.float32)
        with pytest.warns(AbreastWarning, match="compresses") if abreast.world().is_main else contextlib.nullcontext():
            trainer_of(model, make_sgd(model), loss_of, strategy).fit(loader)
        plain_loop(expected, make_sgd(expected), loader)
        assert_same_weights(model, expected, 0.02)
        assert not torch.allclose(model[0].weight, expected[0].weight, 0, 1e-6)
    assert state.iter == 5


@together
def test_a_function_may_make_the_wrapper(folder):
    made = []

    def wrap(module):
        made.append(DistributedDataParallel(module, find_unused_parameters=True))
        return made[-1]

    assert_parity(TorchDDP(wrap=wrap), loss_of)
    assert len(made) == 1
    with pytest.raises(SetupError, match="must return a DistributedDataParallel, not a Net"):
        assert_parity(TorchDDP(wrap=lambda module: module), loss_of)
    with pytest.raises(SetupError, match="not a copy"):
        assert_parity(TorchDDP(wrap=lambda module: DistributedDataParallel(make_net())), loss_of)


@together
def test_a_wrapped_model_is_not_wrapped_again_and_works_afterwards(folder):
    model, expected, loader, sums = make_model(), make_model(), make_loader(19, 6), []
    wrapper = DistributedDataParallel(model)
    wrapper.register_comm_hook(None, lambda _, bucket: sums.append(1) or default_hooks.allreduce_hook(None, bucket))

    def step(given, batch):
        assert given is wrapper
        return loss_of(given, batch)

    trainer = trainer_of(wrapper, make_sgd(model), step, "auto", micro_batch_size=1, run_dir=folder)
    trainer.fit(loader, loader)
    plain_loop(expected, make_sgd(expected), loader)
    assert_same_weights(model, expected)
    assert len(sums) == 1 + 4  # the pass that settles the buckets, and the steps
    resumed = make_model(seed=1)
    trainer_of(resumed, make_sgd(resumed), loss_of, "ddp", run_dir=folder).fit(loader, epochs=2, resume=True)
    x, y = loader.dataset[:6]
    loss_of(wrapper, (x.chunk(3)[abreast.world().rank], y.chunk(3)[abreast.world().rank])).backward()
    expected.zero_grad()
    loss_of(expected, (x, y)).backward()
    torch.testing.assert_close(model[0].weight.grad, expected[0].weight.grad)


@together
def test_buffers_follow_the_step_and_not_rank_0(folder):
    results = []
    for strategy in ("ddp", "torch-ddp", "auto"):
        model = make_model(nn.BatchNorm1d(8))
        given = DistributedDataParallel(model) if strategy == "auto" else model
        trainer_of(given, make_sgd(model), loss_of, strategy, micro_batch_size=3).fit(make_loader(30, 12))
        results.append(model)
    assert_same_weights(results[1], results[0])
    assert_same_weights(results[2], results[0])


@together
def test_what_a_wrapped_model_cannot_do_is_refused(folder):
    model = make_model()
    wrapper = DistributedDataParallel(model)
    with pytest.raises(SetupError, match="arguments would be lost"):
        trainer_of(wrapper, make_sgd(model), loss_of, TorchDDP(static_graph=True))
    with pytest.raises(SetupError, match="casts the model"):
        trainer_of(wrapper, make_sgd(model), loss_of, "torch-ddp", precision="bf16-true")
    with pytest.raises(SetupError, match="plain model"):
        trainer_of(wrapper, make_sgd(model), loss_of, "fsdp")
    model[0].requires_grad_(False)
    with pytest.raises(SetupError, match="frozen or thawed after"):
        trainer_of(wrapper, make_sgd(model), loss_of, "torch-ddp").fit(make_loader())


@together
def test_a_collective_on_one_rank_is_an_error_and_no_hang(folder):
    def step(model, batch):
        if abreast.world().rank == 1:
            abreast.world().all_reduce(torch.ones(1))
        return loss_of(model, batch)

    with pytest.raises(CollectiveError, match="rank 1: all_reduce"):
        assert_parity("torch-ddp", step)


def test_the_trainer_starts_workers_that_have_the_hook():
    model, expected = make_model(), make_model()

    def doubling(state, bucket):
        bucket.buffer().mul_(state)
        return default_hooks.allreduce_hook(None, bucket)

    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        trainer_of(model, make_sgd(model), loss_of, TorchDDP(hook=doubling, hook_state=2), devices=2).fit(make_loader())
    plain_loop(expected, make_sgd(expected, lr=0.2), make_loader())
    assert_same_weights(model, expected)


@pytest.mark.timeout(900)
def test_twenty_fits_on_two_processes_all_end(tmp_path):
    """The time is kept from outside, since a process that deadlocks on the GIL cannot time itself out."""
    source = """
        import abreast
        from tests.reference import assert_same_weights, loss_of, make_loader, make_model, make_sgd, plain_loop

        for seed in range(20):
            model, expected, loader = make_model(seed=seed), make_model(seed=seed), make_loader(9 + seed % 8, 8)
            options = {"devices": ["cpu"] * 2, "strategy": "torch-ddp", "progress": False}
            abreast.Trainer(model, make_sgd(model), loss_of, **options).fit(loader)
            plain_loop(expected, make_sgd(expected), loader)
            assert_same_weights(model, expected)
            print("fit", seed, "is right", flush=True)
    """
    with Job([sys.executable, write_script(tmp_path, source)], cwd=tmp_path) as job:
        for seed in range(20):  # the first two wait for imports, and the others take half a second
            job.wait_for(lambda seed=seed: f"fit {seed} is right" in job.output()[0], 240 if seed < 2 else 25)
        job.finish(60)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bucket_mb": 3}, "Choose one of: .*'bucket_cap_mb'"),
        ({"device_ids": [0]}, "`devices`"),
        ({"broadcast_buffers": True}, "Buffers are merged"),
        ({"hook": "fp16"}, "must be a function"),
        ({"hook_state": 1}, "Pass `hook` too"),
        ({"wrap": DistributedDataParallel, "static_graph": True}, "static_graph would be lost"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises((TypeError, SetupError), match=message):
        TorchDDP(**options)


def test_sparse_gradients_and_meta_models_are_refused():
    for model, message in ((nn.Embedding(3, 3, sparse=True), "sparse"), (nn.Linear(3, 3, device="meta"), '"fsdp"')):
        with pytest.raises(SetupError, match=message):
            trainer_of(model, make_sgd(model), loss_of, "torch-ddp")
