"""NCCL's calls end on the device, long after the host has gone on. Their failures are still errors, and harmless."""

import time

import pytest
import torch

import abreast
from abreast import comm
from abreast.comm import watchdog
from abreast.errors import CollectiveError
from tests import simulator
from tests.reference import assert_same_weights, loss_of, make_loader, make_model, make_sgd, plain_loop
from tests.support.processes import wait_for

pytestmark = pytest.mark.gpu(count=2)
simulated = pytest.mark.gpu(simulated=True)


def test_a_cpu_tensor_on_one_rank_and_a_cuda_tensor_on_another_is_a_disagreement():
    def work():
        world, messages = abreast.world(), []
        mixed = torch.ones(3, device=world.device if world.rank else "cpu")
        for call in (world.all_reduce, world.all_gather, world.broadcast, world.reduce_scatter, world.all_to_all):
            with pytest.raises(CollectiveError) as caught:
                call(mixed)
            messages.append(str(caught.value))
        return messages, world.all_reduce({"host": mixed.cpu(), "device": mixed.cuda()})

    for messages, sums in abreast.launch(work, devices=2, timeout=30):
        for message in messages:
            headline, first, second, _ = message.splitlines()
            assert "disagree" in headline and "device='cpu'" in first and "device='cuda'" in second
        assert [value.tolist() for value in sums.values()] == [[2, 2, 2]] * 2


def cut_the_link(world):
    """The short timeout begins only now, so that it does not cover the start."""
    world.barrier()
    comm.set_timeout(world, 2)
    simulator.nccl.link_is_cut = True


@simulated
@pytest.mark.parametrize("execution", ["eager", "no-read"])
def test_a_gradient_exchange_that_times_out_is_an_error_and_no_step(execution, tmp_path):
    def work():
        model = make_model()
        engine = abreast.Engine(model, make_sgd(model, lr=0.125), loss_of, execution=execution)
        try:
            for batch in engine.batches(make_loader()):
                if engine.step == 3:
                    cut_the_link(engine.world)
                assert not engine.update(batch).skipped
        finally:
            weights = {name: value.cpu() for name, value in model.state_dict().items()}
            torch.save((weights, simulator.device.contexts), tmp_path / f"{engine.world.rank}.partial")
            (tmp_path / f"{engine.world.rank}.partial").rename(tmp_path / f"{engine.world.rank}.pt")
            wait_for(lambda: len(list(tmp_path.glob("*.pt"))) == 2, 60)  # the first error would end the other rank

    with pytest.raises(CollectiveError, match="reached the timeout of 2 s"):
        abreast.launch(work, devices=2, timeout=100)
    expected = make_model()
    plain_loop(expected, make_sgd(expected, lr=0.125), list(make_loader())[:3])
    for rank in range(2):
        weights, contexts = torch.load(tmp_path / f"{rank}.pt")
        assert_same_weights(weights, expected)
        assert contexts == {rank}


@simulated
def test_the_result_of_an_aborted_collective_is_not_returned():
    def work():
        world = abreast.world()
        cut_the_link(world)
        return world.all_reduce(torch.ones((), device=world.device)).item()

    with pytest.raises(CollectiveError, match=r"reached the timeout of 2 s .* in all_reduce"):
        abreast.launch(work, devices=2, timeout=100)


@simulated
def test_a_rank_on_the_second_card_makes_no_context_on_the_first():
    def work():
        model = make_model()
        abreast.Trainer(model, make_sgd(model), loss_of, progress=False).fit(make_loader(), make_loader())
        time.sleep(5 * watchdog.PERIOD)  # for the watchdog's thread to look at the last exchange
        return simulator.device.contexts

    assert abreast.launch(work, devices=2, timeout=100) == [{0}, {1}]
