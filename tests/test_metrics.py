"""Each shipped metric against a figure that is known otherwise, and the interval against the truth."""

import contextlib
import io
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from trtconform import Score
from trtconform.data.dataset import Example
from trtconform.data.metrics.choosing import Meter
from trtconform.errors import InputError


def scored(metric, rows, max_drop=0.01):
    """Each row is the engine's prediction, the float model's, and the label."""
    meter = Meter(metric)
    for number, (ours, theirs, label) in enumerate(rows):
        meter.add(Example(f"s{number}", {}, label), ours, theirs)
    return meter.score(max_drop)


def logits(*classes, count=8):
    return np.eye(count)[list(classes)]


def test_top1_counts_each_batch_row():
    score = scored("top1", [(logits(1, 2, 3), logits(1, 2, 4), [1, 0, 4]), (logits(5), logits(5), 5)])
    assert (score.samples, score.reference, score.score, score.drop) == (4, 0.75, 0.5, 0.25)
    assert [tuple(change) for change in score.changed] == [("s0[2]", 1, 0)]
    score = scored("top1", [(logits(1, 2, 3), logits(1, 2, 4), None)])
    assert (score.labelled, score.reference, score.score) == (False, 1, pytest.approx(2 / 3))


def test_top5_takes_the_fifth_and_not_the_sixth_nor_a_row_with_nan():
    ranked = -np.arange(8.0)
    broken = np.where(ranked == -7, np.nan, ranked)
    assert scored("top5", [(ranked, ranked, 4), (ranked, ranked, 5), (broken, ranked, 0)]).score == pytest.approx(1 / 3)


def test_iou_adds_up_the_pixels_of_all_pictures():
    small, large = np.zeros((2, 1, 1, 10, 10))
    small[..., :2, :] = large[..., :8, :] = 0.9
    assert scored("iou", [(small, large, large > 0.5), (large, large, 255 * (large > 0.5))]).score == 100 / 160
    assert scored("iou", [(20 * small - 10, 20 * large - 10, None)]).score == 0.25
    classes = np.stack([np.full((2, 2), 0.5), np.eye(2), np.zeros((2, 2))])[None]
    assert scored("iou", [(classes, classes, np.array([[1, 1], [0, 1]]))]).score == pytest.approx((1 / 2 + 2 / 3) / 2)


def test_error_rates_count_edits_and_lower_is_better():
    score = scored("wer", [("the cat sat down", "the cat sat", "the cat sat"), (["a b"], ["a x"], ["a x"])])
    assert (score.reference, score.score, score.drop, score.describe_drop()[:4]) == (0, 0.4, 0.4, "+0.4")
    assert scored("cer", [("kitten", "sitting", None)]).score == 3 / 7
    path = logits(0, 3, 3, 0, 3, 4, 4, 0)[None]
    assert scored("cer", [(path, path, [3, 3, 4, 5])]).score == 0.25


def test_psnr_and_ssim_take_the_range_from_the_label():
    picture = np.random.default_rng(0).random((1, 3, 16, 16))
    assert scored("psnr", [(picture + 0.01, picture + 0.001, picture)]).drop == pytest.approx(20)
    assert scored("psnr", [(255 * picture + 2.55, 255 * picture, None)]).score == pytest.approx(40)
    assert scored("psnr", [(picture + 0.001, picture, None)] * 3).is_within
    last = picture.transpose(0, 2, 3, 1)
    first, second = (scored("ssim", [(own * 0.5, own, None)]) for own in (picture, last))
    assert first.reference == 1 and 0.5 < first.score == pytest.approx(second.score) and first.score < 0.7


def test_cosine_and_recall_of_embeddings():
    assert scored(
        "cosine", [(np.float64([[1, 1], [0, 3]]), np.float64([[2, 0], [0, 1]]), None)]
    ).score == pytest.approx((0.5**0.5 + 1) / 2)
    angles = np.float64([0, 0.1, 1, 1.1])
    theirs, ours = (np.stack([np.cos(own), np.sin(own)], 1) for own in (angles, angles + np.float64([0, 0.7, 0, 0])))
    assert scored("recall", [(ours, theirs, ["a", "a", "b", "b"])]).score == 0.75
    assert scored("recall", [(ours, theirs, None)]).score == 0.75


@given(st.integers(0, 10**6))
def test_map_is_what_pycocotools_gives_for_the_whole_dataset(seed):
    random = np.random.default_rng(seed)
    rows, truths, found = [], [], []
    for image in range(4):
        corners = random.random((random.integers(image == 0, 5), 2)) * 50
        boxes = np.hstack([corners, corners + 20])
        labels = random.integers(0, 3, len(boxes))
        ours = {"boxes": boxes + random.normal(0, 2, boxes.shape), "scores": random.random(len(boxes))}
        ours["labels"] = np.where(random.random(len(boxes)) < 0.2, 3, labels)
        rows.append((ours, ours, {"boxes": boxes, "labels": labels}))
        for into, own in ((truths, rows[-1][2]), (found, ours)):
            for at, box in enumerate(own["boxes"]):
                entry = {"image_id": image, "category_id": int(own["labels"][at]), "score": ours["scores"][at]}
                into.append(
                    entry | {"bbox": [*box[:2], *box[2:] - box[:2]], "id": len(into) + 1, "area": 1, "iscrowd": 0}
                )
    with contextlib.redirect_stdout(io.StringIO()):
        coco = COCO()
        coco.dataset = {"images": [{"id": at} for at in range(4)], "categories": [{"id": at} for at in range(4)]}
        coco.dataset |= {"annotations": truths, "info": {}}
        coco.createIndex()
        evaluation = COCOeval(coco, coco.loadRes(found), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    assert scored("map", rows).score == pytest.approx(evaluation.stats[0])


def test_a_float_model_that_finds_nothing_gives_no_score():
    nothing = {"boxes": np.zeros((0, 4)), "scores": []}
    score = scored("map", [(nothing, nothing, None)] * 400)
    assert math.isnan(score.reference) and not score.is_within and not score.is_beyond


@pytest.mark.parametrize(("count", "is_within"), [(1, False), (100, False), (400, True)])
def test_few_samples_without_a_difference_do_not_show_that_there_is_none(count, is_within):
    def is_right(prediction, label):
        return prediction.argmax() == label

    for metric in ("top1", is_right):
        score = scored(metric, [(logits(1), logits(1), 1)] * count)
        assert (score.drop, score.is_within, score.is_beyond) == (0, is_within, False)
        assert Score.from_json(score.as_json()).is_within == is_within


@pytest.mark.parametrize(("lost", "gained"), [(0.002, 0), (0.02, 0.01), (0.2, 0.05)])
def test_the_interval_holds_the_true_drop(lost, gained):
    held = 0
    for seed in range(40):
        draws = np.random.default_rng(seed).random(300)
        ours, theirs = logits(*np.int64(draws < lost)), logits(*np.int64(draws > 1 - gained))
        low, high = scored("top1", [(ours, theirs, np.zeros(300, int))]).interval
        held += low <= lost - gained <= high
        assert high - low < 0.04 + 8 * math.sqrt((lost + gained) / 300)
    assert held >= 38


def test_a_function_of_ones_own_may_be_an_error():
    def distance(prediction, label):
        return np.abs(prediction - label).mean(-1)

    distance.higher_is_better = False
    score = scored(distance, [(np.full((2, 3), 0.5), np.full((2, 3), 0.1), np.zeros(3))] * 5)
    assert (score.name, score.samples, score.drop, score.is_beyond) == ("distance", 10, pytest.approx(0.4), True)


@pytest.mark.parametrize(
    ("metric", "rows", "words"),
    [
        ("top1", [(logits(1), logits(1), 8)], "labels that are indices"),
        ("top5", [(logits(1, count=4), logits(1, count=4), 1)], "more than 5 scores"),
        ("top1", [(logits(1), logits(1), 1), (logits(1), logits(1), None)], "Give all a label, or none"),
        ("top1", [({"a": logits(1), "b": logits(1)},) * 2 + (1,)], "Pick one with --postprocess"),
        ("map", [(logits(1), logits(1), None)], "Make those with --postprocess"),
        ("wer", [(logits(1), logits(1), "one")], "Decode them with --postprocess"),
        ("cer", [(logits(1), logits(1), "one")], "text, and the other indices"),
        ("top-1", [], "Did you mean 'top1'"),
    ],
)
def test_what_a_metric_cannot_take_gets_a_message(metric, rows, words):
    with pytest.raises(InputError, match=words):
        scored(metric, rows)
