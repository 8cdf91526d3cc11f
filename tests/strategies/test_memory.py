"""DDP holds no second copy of a large gradient, and never touches memory that something else uses."""

import gc
import sys
import time
import warnings
import weakref

import pytest
import torch
from torch import nn

import abreast
from abreast.strategies import ddp, heap
from tests.reference import assert_same_weights, loss_of, make_loader, make_model, make_sgd, plain_loop
from tests.strategies.together import Together

together = Together()


class Awkward(nn.Module):
    """Its matrices are large. With `twins`, two get views of one gradient. One is used by few samples."""

    def __init__(self, twins):
        super().__init__()
        self.twins = twins
        torch.manual_seed(0)
        self.body = make_model()
        self.left, self.right, self.rare, self.unused = (nn.Parameter(torch.randn(25).double() / 5) for _ in range(4))

    def forward(self, x):
        left, right = self.left.view(5, 5), self.right.view(5, 5)
        x = x @ (left + right if self.twins else left * right)
        chosen = x[:, :1] > 1
        return self.body(x + chosen * (x @ self.rare.view(5, 5)) if chosen.any() else x)


@together
def test_gradients_that_are_summed_where_they_lie_give_the_plain_loops_weights(folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ddp, "SUMMED_WHERE_IT_LIES", 100)
        for size in (None, 1):
            model, expected = Awkward(size is None), Awkward(size is None)
            optimizer = make_sgd(model, weight_decay=0.1)
            abreast.Trainer(model, optimizer, loss_of, micro_batch_size=size, progress=False).fit(make_loader())
            plain_loop(expected, make_sgd(expected, weight_decay=0.1), make_loader())
            assert_same_weights(model, expected)


@together
def test_a_large_gradient_is_not_copied_unless_a_hook_keeps_it(folder):
    torch.manual_seed(0)
    model, seen, kept = nn.Linear(2048, 4096, bias=False), [], []
    model.weight.register_post_accumulate_grad_hook(lambda weight: seen.append(weight.grad.data_ptr()))
    engine = abreast.Engine(model, make_sgd(model, momentum=0), lambda model, x: model(x).sum(1).mean())
    batches = engine.batches([torch.ones(3, 2048)] * 2)
    engine.update(next(batches))
    assert model.weight.grad.data_ptr() == seen[0]
    torch.testing.assert_close(model.weight.grad, torch.ones(4096, 2048))
    model.weight.register_post_accumulate_grad_hook(lambda weight: kept.append(weight.grad))
    engine.update(next(batches))
    torch.testing.assert_close(kept[0] * 3, model.weight.grad)
    engine.close()


@together
def test_the_buckets_are_freed_after_a_wait_that_the_watchdog_has_looked_at(folder):
    model = make_model()
    engine = abreast.Engine(model, make_sgd(model), loss_of)
    gc.disable()
    try:
        batch = next(engine.batches(make_loader()))
        time.sleep(1.5 * (abreast.world().rank == 0))
        engine.update(batch)
        bucket = weakref.ref(model[0].weight.grad.untyped_storage())
        assert bucket() is not None
        engine.close()
        assert bucket() is None
    finally:
        gc.enable()


@together
def test_sparse_buffers_are_rank_0s_and_stay_sparse(folder):
    def build(layout, rank):
        model = make_model()
        model.register_buffer("mix", torch.ones(5, 5).double().tril(rank).to_sparse(layout=layout))
        return model

    def loss(model, batch):
        return loss_of(model, ((model.mix @ batch[0].T).T, batch[1]))

    for layout in (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sparse ")
            model, expected = build(layout, abreast.world().rank), build(layout, 0)
            abreast.Trainer(model, make_sgd(model), loss, progress=False).fit(make_loader())
        plain_loop(expected, make_sgd(expected), make_loader(), loss=loss)
        assert_same_weights(model, expected)


@pytest.mark.skipif(sys.platform != "linux", reason="trims on Linux only")
def test_only_new_memory_that_no_tensor_uses_is_trimmed():
    def trimmed(keep=False, new=True):
        trimmer = heap.HeapTrimmer(heap.MIN_TOTAL)
        gradient = torch.ones(10 << 20)
        if not new:
            trimmer.start_backward()
        storage, gradient = gradient.untyped_storage(), gradient[:1] if keep else None
        trimmer.discard(storage)
        return torch.empty(0).set_(storage)[5 << 20] == 0

    assert trimmed()
    assert not trimmed(keep=True)
    assert not trimmed(new=False)
