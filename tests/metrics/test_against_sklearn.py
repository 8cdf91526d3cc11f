"""Every metric equals scikit-learn's within 1e-9, for any split into batches and ranks."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as sk

from abreast import metrics as ours
from tests.metrics.splitting import close, plain, problems

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:sklearn")
TASKS = ["binary", "multiclass", "multilabel"]
AVERAGES = [None, "micro", "macro", "weighted"]


def decide(problem, task):
    """The predicted labels, all labels, and the options that make ours decide in the same way."""
    if task == "multiclass":
        return problem.scores.numpy().argmax(1), range(problem.scores.shape[1]), {}
    labels = range(2 if task == "binary" else problem.scores.shape[1])
    return (problem.scores.numpy() > 0.25).astype(int), labels, {"threshold": 0.25}


@pytest.mark.parametrize("task", TASKS)
@given(data=st.data())
def test_accuracy(task, data):
    problem = data.draw(problems(task))
    guess, _, options = decide(problem, task)
    expected = close(sk.accuracy_score(problem.target.flatten(), guess.flatten()))
    assert problem.through(ours.Accuracy(**options)) == expected
    assert problem.through(ours.Accuracy(), preds=torch.from_numpy(guess)) == expected


@given(problems("multiclass", least_classes=4), st.integers(1, 3))
def test_top_k_accuracy(problem, k):
    classes = problem.scores.shape[1]
    # scikit-learn gives a tie to the highest class, and argmax to the lowest.
    expected = sk.top_k_accuracy_score(classes - 1 - problem.target, problem.scores.flip(1), k=k, labels=range(classes))
    assert problem.through(ours.Accuracy(top_k=k)) == close(expected)


@pytest.mark.parametrize("average", AVERAGES)
@pytest.mark.parametrize("task", TASKS)
@given(data=st.data(), zero_division=st.sampled_from([0.0, 1.0, math.nan]), beta=st.sampled_from([0.5, 1, 2]))
def test_precision_recall_and_f_beta(task, average, data, zero_division, beta):
    problem = data.draw(problems(task))
    guess, labels, options = decide(problem, task)
    shared = {"average": average, "zero_division": zero_division}
    *expected, support = sk.precision_recall_fscore_support(
        problem.target, guess, beta=beta, labels=labels if average is None else None, **shared
    )
    f_beta = ours.F1(**shared, **options) if beta == 1 else ours.FBeta(beta=beta, **shared, **options)
    metrics = [ours.Precision(**shared, **options), ours.Recall(**shared, **options), f_beta]
    for metric, value in zip(metrics, expected, strict=True):
        assert plain(problem.through(metric)) == close(value)
    if average is None:
        assert plain(problem.through(ours.Support())) == close(support)


@given(problems("binary"))
def test_two_classes_report_the_positive_one_by_default(problem):
    expected = close(sk.f1_score(problem.target, problem.scores > 0, zero_division=0))
    assert problem.through(ours.F1(threshold=0)) == expected
    assert problem.through(ours.F1(), preds=torch.stack([0 * problem.scores, problem.scores], 1)) == expected
    assert problem.through(ours.F1(), preds=problem.scores > 0) == expected
    assert problem.through(ours.F1(num_classes=2), preds=(problem.scores > 0).long()) == expected


@pytest.mark.parametrize("average", AVERAGES)
@pytest.mark.parametrize("task", TASKS)
@given(data=st.data(), zero_division=st.sampled_from([0.0, 1.0]))
def test_iou_dice_and_tversky(task, average, data, zero_division):
    problem = data.draw(problems(task))
    guess, labels, options = decide(problem, task)
    shared = {"average": average, "zero_division": zero_division}
    theirs = {"y_true": problem.target, "y_pred": guess, "labels": labels if average is None else None, **shared}
    jaccard, dice = close(sk.jaccard_score(**theirs)), close(sk.f1_score(**theirs))
    assert plain(problem.through(ours.IoU(**shared, **options))) == jaccard
    assert (
        plain(problem.through(ours.ClassScore(lambda tp, fp, fn: tp / (tp + fp + fn), **shared, **options))) == jaccard
    )
    assert plain(problem.through(ours.Dice(**shared, **options))) == dice
    tversky = ours.Tversky(alpha=0.2, beta=0.8, **shared, **options)
    assert plain(problem.through(tversky)) == close(sk.fbeta_score(beta=2, **theirs))


@given(problems("multiclass", every_class=True))
def test_class_weights(problem):
    weights = np.arange(problem.scores.shape[1])
    per_class = sk.jaccard_score(problem.target, problem.scores.argmax(1), average=None)
    assert problem.through(ours.IoU(class_weights=weights)) == close(np.average(per_class, weights=weights))


@pytest.mark.parametrize("normalize", [None, "true", "pred", "all"])
@pytest.mark.parametrize("task", ["binary", "multiclass"])
@given(data=st.data())
def test_confusion_matrix(task, normalize, data):
    problem = data.draw(problems(task))
    guess, labels, options = decide(problem, task)
    expected = sk.confusion_matrix(problem.target, guess, labels=labels, normalize=normalize)
    np.testing.assert_allclose(problem.through(ours.ConfusionMatrix(normalize=normalize, **options)), expected, 0, 1e-9)


@given(problems("multilabel"))
def test_multilabel_confusion_matrices(problem):
    expected = sk.multilabel_confusion_matrix(problem.target, problem.scores > 0)
    assert problem.through(ours.ConfusionMatrix(threshold=0)).tolist() == expected.tolist()


@pytest.mark.parametrize("average", AVERAGES)
@pytest.mark.parametrize("ignore_index", [-100, 255, 0])
@given(problem=problems("multiclass", least_classes=3, every_class=True))
def test_ignored_samples_are_as_if_absent(ignore_index, average, problem):
    target = problem.target.clone()
    target[problem.scores.shape[1] :: 2] = ignore_index
    kept = target != ignore_index
    scores = problem.scores.masked_fill(~kept[:, None], math.nan)  # as a fully masked row of attention leaves them
    labels = [label for label in range(scores.shape[1]) if label != ignore_index]
    truth, guess = target[kept], scores[kept].argmax(1)
    options = {"average": average, "ignore_index": ignore_index}
    assert problem.through(ours.Accuracy(ignore_index=ignore_index), scores, target) == close(
        (truth == guess).double().mean()
    )
    expected = sk.f1_score(truth, guess, labels=labels, average=average)
    assert plain(problem.through(ours.F1(**options), scores, target)) == close(expected)
    expected = sk.roc_auc_score(F.one_hot(truth)[:, labels], scores[kept][:, labels], average=average)
    assert plain(problem.through(ours.AUC(**options), scores, target)) == close(expected)


@pytest.mark.parametrize("average", AVERAGES)
@pytest.mark.parametrize("task", TASKS)
@given(data=st.data(), scale=st.sampled_from([1e-30, 0.3, 1, 1e6]), shift=st.sampled_from([0, 2]))
def test_auc_and_average_precision_at_any_scale(task, average, data, scale, shift):
    problem = data.draw(problems(task, every_class=True))
    scores = (problem.scores + shift) * scale
    truth = F.one_hot(problem.target) if task == "multiclass" else problem.target
    for metric, oracle in ((ours.AUC, sk.roc_auc_score), (ours.AveragePrecision, sk.average_precision_score)):
        actual = np.ravel(plain(problem.through(metric(average=average), preds=scores))).tolist()
        assert actual == close(np.ravel(oracle(truth, scores, average=average)))


@pytest.mark.parametrize("average", ["micro", "macro", "weighted"])
@given(problem=problems("multiclass", least_classes=3, every_class=True))
def test_multiclass_auc_of_probabilities_and_declared_logits(average, problem):
    probabilities = problem.scores.softmax(1)
    expected = close(sk.roc_auc_score(problem.target, probabilities, multi_class="ovr", average=average))
    assert problem.through(ours.AUC(average=average), preds=probabilities) == expected
    assert problem.through(ours.AUC(average=average, logits=True)) == expected


@given(problems("binary", every_class=True))
def test_auc_of_one_or_two_columns(problem):
    logit = problem.scores
    expected = close(sk.roc_auc_score(problem.target, logit))
    offset = torch.arange(len(logit)) % 3 * (logit == logit.round())  # softmax ignores it; exact in floating point
    for preds in (logit[:, None], torch.stack([offset, offset + logit], 1)):
        assert problem.through(ours.AUC(), preds=preds) == expected
    for chance in (logit.sigmoid(), (logit * 10 - 100).sigmoid()):
        expected = close(sk.roc_auc_score(problem.target, chance))
        assert problem.through(ours.AUC(), preds=torch.stack([1 - chance, chance], 1)) == expected


@pytest.mark.parametrize("average", AVERAGES)
@pytest.mark.parametrize("task", TASKS)
@given(data=st.data(), logits=st.booleans())
def test_binned_auc_is_the_auc_of_the_bins(task, average, data, logits):
    problem = data.draw(problems(task, every_class=True))
    probabilities = problem.scores.softmax(1) if task == "multiclass" else problem.scores.sigmoid()
    truth = F.one_hot(problem.target) if task == "multiclass" else problem.target
    expected = sk.roc_auc_score(truth, (probabilities * 7).floor().clamp(max=6), average=average)
    actual = problem.through(ours.BinnedAUC(bins=7, average=average, logits=logits), None if logits else probabilities)
    assert np.ravel(plain(actual)).tolist() == close(np.ravel(expected))
