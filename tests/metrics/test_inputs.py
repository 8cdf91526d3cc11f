"""What users pass: layouts, dtypes, mistakes."""

import math
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn import metrics as sk
from torch.utils._python_dispatch import TorchDispatchMode

from abreast.errors import AbreastWarning
from abreast.metrics import (
    AUC,
    F1,
    Accuracy,
    AveragePrecision,
    BinnedAUC,
    ClassScore,
    ConfusionMatrix,
    Dice,
    FBeta,
    IoU,
    Precision,
    Support,
    Tversky,
)
from abreast.tree import tensors
from tests.metrics.splitting import close, value_of


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def labels(classes, *shape):
    return torch.randint(classes, shape, generator=torch.Generator().manual_seed(classes))


@pytest.mark.parametrize(
    ("preds", "target", "dim"),
    [
        ((30, 4), (30,), 1),
        ((30, 4), (30, 1), 1),
        ((3, 4, 5, 6), (3, 5, 6), 1),
        ((3, 4, 5, 6), (3, 1, 5, 6), 1),
        ((3, 4, 7), (3, 7), 1),
        ((3, 7, 4), (3, 7), -1),
        ((3, 7, 4), (3, 7, 1), -1),
        ((30, 1, 4), (30, 1), -1),
        ((3, 5, 6, 4), (3, 5, 6), -1),
    ],
)
def test_the_axis_of_classes_follows_from_the_shapes(preds, target, dim):
    preds, target = randn(*preds), labels(4, *target)
    rows, truth = preds.movedim(dim, -1).reshape(-1, 4), target.flatten()
    assert value_of(Accuracy(), preds, target) == close(sk.accuracy_score(truth, rows.argmax(1)))
    assert value_of(F1(), preds, target) == close(sk.f1_score(truth, rows.argmax(1), average="macro"))
    assert value_of(AUC(), preds, target) == close(sk.roc_auc_score(F.one_hot(truth), rows))


@pytest.mark.parametrize("dtype", [torch.long, torch.float32, torch.bool, torch.uint8])
@pytest.mark.parametrize(
    ("preds", "target"),
    [
        ((30,), (30,)),
        ((30, 1), (30,)),
        ((30,), (30, 1)),
        ((30, 1), (30, 1)),
        ((3, 5, 6), (3, 5, 6)),
        ((3, 1, 5, 6), (3, 5, 6)),
        ((3, 5, 6), (3, 1, 5, 6)),
        ((3, 1, 5, 6), (3, 1, 5, 6)),
        ((3, 7, 1), (3, 7)),
    ],
)
def test_one_score_per_target_value_is_binary(preds, target, dtype):
    preds, target = randn(*preds), labels(2, *target).to(dtype)
    scores, truth = preds.flatten(), target.flatten().long()
    assert value_of(Accuracy(), preds, target) == close(sk.accuracy_score(truth, scores > 0))
    assert value_of(Dice(), preds, target) == close(sk.f1_score(truth, scores > 0))
    assert value_of(AUC(), preds, target) == close(sk.roc_auc_score(truth, scores))


def test_masks_with_a_channel_per_label_are_multilabel():
    preds, target = randn(2, 3, 5, 6), labels(2, 2, 3, 5, 6)
    truth, guess = (t.movedim(1, -1).reshape(-1, 3) for t in (target, preds > 0))
    expected = dict(zip("abc", sk.f1_score(truth, guess, average=None), strict=True))
    assert value_of(Dice(average=None, names=["a", "b", "c"]), preds, target) == pytest.approx(expected)


def test_soft_targets_count_as_their_likeliest_class():
    preds, target = randn(20, 3), randn(20, 3).flip(0).softmax(1)
    assert value_of(Accuracy(task="multiclass"), preds, target) == close(
        sk.accuracy_score(target.argmax(1), preds.argmax(1))
    )


def test_arrays_lists_and_a_squeezed_single_sample():
    assert value_of(Accuracy(), np.array([1, 2, 0])[::-1], [0, 2, 2]) == close(2 / 3)
    assert value_of(Accuracy(), torch.tensor(-2.0), torch.tensor([0])) == 1


def test_an_ambiguous_axis_is_refused_unless_declared_or_seen_before():
    preds, target = randn(5, 4, 4), labels(4, 5, 4)
    with pytest.raises(ValueError, match=r"either axis\. Pass class_dim"):
        Accuracy().update(preds, target)
    for dim in (1, -1):
        assert value_of(Accuracy(class_dim=dim), preds, target) == close((preds.argmax(dim) == target).double().mean())
    metric = Accuracy()
    metric.update(randn(5, 3, 4), labels(4, 5, 3))
    metric.reset()
    assert value_of(metric, preds, target) == close((preds.argmax(-1) == target).double().mean())


def test_a_batch_of_logits_between_0_and_1_is_not_taken_for_probabilities():
    logits, target = torch.tensor([0.1, 0.3, 0.4, -2.0, 3.0]), torch.tensor([1, 1, 1, 0, 1])
    accuracy, auc = Accuracy(), AUC()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for rows in (slice(3), slice(3, 5)):
            accuracy.update(logits[rows], target[rows])
            auc.update(logits[rows], target[rows])
        assert (accuracy.compute(), auc.compute()) == (1, 1)


def test_scores_that_are_all_between_0_and_1_are_cut_at_a_half_with_a_warning():
    scores, target = torch.tensor([0.1, 0.3, 0.9]), torch.tensor([0, 0, 1])
    with pytest.warns(AbreastWarning, match=r"threshold=0\.5 for probabilities, threshold=0 for logits"):
        assert value_of(Accuracy(), scores, target) == 1
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert value_of(Accuracy(threshold=0.5), scores, target) == 1
        assert value_of(Accuracy(threshold=0), scores, target) == close(1 / 3)
        assert value_of(Accuracy(), scores.round(), target) == 1


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_perfect_large_mask_in_half_precision(dtype):
    mask = (randn(1, 1, 512, 512) > -1).to(dtype)
    for metric in (Dice(), IoU(), Accuracy(), AUC(), BinnedAUC()):
        assert value_of(metric, mask, mask) == 1


@pytest.mark.parametrize("zero_division", [0.0, 1.0, math.nan])
def test_a_class_that_never_occurs_does_not_spoil_a_perfect_prediction(zero_division):
    target = labels(2, 2, 8, 8)
    options = {"num_classes": 3, "zero_division": zero_division}
    assert value_of(IoU(**options), target, target) == 1
    assert list(value_of(IoU(average=None, **options), target, target).values()) == close([1, 1, zero_division])


def test_auc_leaves_out_a_class_that_never_occurs():
    scores, target = randn(20, 3), labels(2, 20)
    each = [sk.roc_auc_score(target == label, scores[:, label]) for label in (0, 1)]
    assert list(value_of(AUC(average=None), scores, target).values()) == close([*each, math.nan])
    assert value_of(AUC(), scores, target) == close(np.mean(each))
    assert math.isnan(value_of(AUC(), scores[:, 0], 0 * target))


def test_infinite_scores_rank_and_decide():
    scores, target = torch.tensor([math.inf, -math.inf, 0.5]), torch.tensor([1, 0, 1])
    assert value_of(AUC(), scores, target) == value_of(Accuracy(), scores, target) == 1
    assert value_of(Accuracy(), torch.tensor([[-math.inf, 0.0]]), torch.tensor([1])) == 1


EVERY_KIND = [Accuracy, F1, ConfusionMatrix, AUC, AveragePrecision, BinnedAUC]


@pytest.mark.parametrize("kind", EVERY_KIND)
def test_compute_and_merge_change_nothing_and_reset_forgets(kind):
    scores, target = randn(20, 3).softmax(1).requires_grad_(), labels(3, 20)
    first, second = kind(), kind()
    reused, reused_target = scores.detach().clone(), target.clone()
    before = value_of(first, reused, reused_target)
    reused.zero_(), reused_target.zero_()
    second.merge(first)
    second.update(scores.flip(0), target)
    assert not np.array_equal(second.compute(), before)
    np.testing.assert_array_equal(first.compute(), before)
    np.testing.assert_array_equal(first.compute(), before)
    second.reset()
    np.testing.assert_array_equal(value_of(second, scores, target), before)


def test_no_samples_give_nan():
    assert all(math.isnan(kind().compute()) for kind in (Accuracy, F1, AUC, BinnedAUC))
    assert math.isnan(value_of(Accuracy(), randn(2, 3), torch.tensor([-100, -100])))


@pytest.mark.parametrize("kind", EVERY_KIND)
@pytest.mark.parametrize(
    ("preds", "target", "message"),
    [
        ([[0.2, 0.3, 0.5]] * 2, [0, 3], "the label 3, but the labels are 0 to 2"),
        ([[0.2, 0.3, 0.5]] * 2, [0, 256], "the label 256"),
        ([[0.2, 0.3, 0.5]] * 2, [-1, 0], "the label -1.*ignore_index=-1"),
        ([0.2, 0.3], [2, 0], "the label 2, but the labels are 0 to 1"),
        ([[0.2, 0.3]], [[1, 7]], "the label 7, but the labels are 0 to 1"),
        ([0.2, 0.3], [0.25, 1.0], "holds 0.25, which is no label"),
        ([0.2, 0.3], [math.nan, 1.0], "holds nan, which is no label"),
        ([0.2, math.nan], [0, 1], "NaN"),
        ([[0.9, math.nan, 0.1]], [0], "NaN"),
        ([[0.2, 0.8]] * 3, [0, 1], r"shape \(3, 2\) and a target of shape \(2,\)"),
        ([0.2, 0.8], [[0, 1], [1, 0]], r"shape \(2,\) and a target of shape \(2, 2\)"),
        ([0.2], None, "target must be a tensor of numbers, not NoneType"),
        ({"logits": 1}, [0], "preds must be a tensor of numbers, not dict"),
    ],
)
def test_bad_input_names_the_metric_and_the_value(kind, preds, target, message):
    with pytest.raises(ValueError, match=f"^{kind.__name__}: .*{message}"):
        value_of(kind(), preds, target)


@pytest.mark.parametrize(
    ("metric", "preds", "message"),
    [
        (F1(), [0, 1], "Pass num_classes"),
        (F1(num_classes=3), [0, 5], "preds holds the label 5"),
        (F1(num_classes=3), [[0.0, 1.0]] * 2, "3 classes were declared"),
        (F1(average="binary"), [[0.0, 1.0, 2.0]] * 2, "needs two classes"),
        (F1(threshold=0.3), [[0.0, 1.0]] * 2, "threshold=0.3 has no effect"),
        (F1(task="multilabel"), [[0.0, 1.0]] * 2, "do not fit task='multilabel'"),
        (Accuracy(top_k=3), [[0.0, 1.0]] * 2, "top_k=3 needs scores for at least 3"),
        (AUC(task="multiclass"), [0, 1], "needs a score per class"),
        (BinnedAUC(), [-1.5, 0.5], "holds -1.5, which is no probability.*logits=True"),
        (BinnedAUC(bins=2**30), [0.1, 0.5], "fewer bins"),
        (ConfusionMatrix(num_classes=50000), [0, 1], "limit of 4096"),
        (ClassScore(lambda tp, fp, fn: tp.sum()), [-1.0, 1.0], "one value per class"),
    ],
)
def test_options_that_do_not_fit_the_input_are_refused(metric, preds, message):
    with pytest.raises(ValueError, match=message):
        value_of(metric, preds, [0, 1])


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (F1, {"average": "mean"}, "'macro'"),
        (F1, {"task": "regression"}, "'multilabel'"),
        (F1, {"names": ["a", "b"]}, "average=None"),
        (F1, {"names": ["a", "a"], "average": None}, "another name for each"),
        (F1, {"names": ["a", "b"], "average": None, "num_classes": 3}, "2 names"),
        (F1, {"zero_division": "warn"}, "zero_division must be a number"),
        (F1, {"threshold": math.nan}, "threshold must be a number"),
        (F1, {"ignore_index": [0, 1]}, "ignore_index must be a whole number"),
        (IoU, {"class_weights": [1, -1]}, "class_weights must be"),
        (IoU, {"class_weights": [1, 1], "average": "micro"}, "cannot go with"),
        (FBeta, {"beta": -1}, "beta must be"),
        (Accuracy, {"top_k": 0}, "top_k must be"),
        (ConfusionMatrix, {"normalize": True}, "'true'"),
    ],
)
def test_bad_options_are_refused_at_once(kind, options, message):
    with pytest.raises(ValueError, match=message):
        kind(**options)


@pytest.mark.parametrize("kind", [Accuracy, F1, ConfusionMatrix])
def test_later_batches_on_the_cpu_are_counted_and_checked_like_the_first(kind):
    scores, target = randn(30, 3).round(), labels(3, 30)
    target[25] = -100
    metric = kind()
    for batch in zip(scores.split(10), target.split(10), strict=True):
        metric.update(*batch)
    np.testing.assert_array_equal(metric.compute(), value_of(kind(), scores, target))
    for score, label, message in [(math.nan, 0, "NaN"), (0.0, 3, "label 3"), (0.0, -1, "label -1")]:
        metric.reset()
        with pytest.raises(ValueError, match=message):
            value_of(metric, torch.tensor([[1.0, score, 0.0]]), torch.tensor([label]))


def test_a_change_in_the_number_of_classes_is_refused_and_loses_nothing():
    metric = F1()
    before = value_of(metric, randn(9, 3), labels(3, 9))
    with pytest.raises(ValueError, match=r"classes was 3 .* is 4"):
        metric.update(randn(9, 4), labels(4, 9))
    assert metric.compute() == before


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        self.seen.append((operation, [t.shape for t in tensors(result)]))
        return result


@pytest.mark.parametrize("preds_shape", [(8,), (8, 3), (8, 3, 5)])
@pytest.mark.parametrize("same_shape", [False, True])
@pytest.mark.parametrize(
    "make",
    [Accuracy, Precision, Support, ConfusionMatrix, lambda: Tversky(alpha=1, beta=0), lambda: BinnedAUC(logits=True)],
)
def test_counting_reads_no_value_and_keeps_a_constant_state(make, preds_shape, same_shape):
    target_shape = preds_shape if same_shape else preds_shape[:1] + preds_shape[2:]
    # A tensor on the meta device has no values, so reading one, or a shape that depends on one, raises.
    preds, target = torch.empty(preds_shape, device="meta"), torch.empty(target_shape, device="meta")
    metric, sizes, traces = make(), [], []
    for _ in range(3):
        with Operations() as operations:
            metric.update(preds, target)
        traces.append(operations.seen)
        sizes.append(sum(tensor.numel() for tensor in tensors(metric.state_dict())))
    assert sizes[0] == sizes[2] > 0
    assert traces[1] == traces[2]
    assert not {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & {
        t for op, _ in traces[2] for t in op.tags
    }
