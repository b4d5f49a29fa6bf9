"""COCO's mean average precision of boxes, by pycocotools."""

import contextlib
import copy
import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from trtconform.compare.budget import CONFIDENT
from trtconform.data.metrics.base import Metric


class BoxMap(Metric):
    """The mean over the classes and over overlaps from 0.5 to 0.95, of each picture's 100 best boxes of a class."""

    extra = "pycocotools"

    def answer(self, prediction: Any) -> Any:
        """The float model's confident boxes."""
        pictures = [_fields(picture, scored=True) for picture in _pictures(prediction)]
        return [{key: values[own["scores"] >= CONFIDENT] for key, values in own.items()} for own in pictures]

    def measure(self, prediction: Any, label: Any) -> Sequence[Any]:
        """By class, how the picture's boxes match its labels."""
        measured = []
        for found, wanted in zip(_pictures(prediction), _pictures(label), strict=True):
            with contextlib.redirect_stdout(io.StringIO()):
                evaluation = _evaluation()
                evaluation.cocoGt = _as_coco(_fields(wanted, scored=False))
                evaluation.cocoDt = _as_coco(_fields(found, scored=True))
                evaluation.params.imgIds = [0]
                evaluation.params.catIds = [*evaluation.cocoGt.catToImgs, *evaluation.cocoDt.catToImgs]
                evaluation.evaluate()
            measured.append({int(own["category_id"]): _needed(own) for own in evaluation.evalImgs if own})
        return measured

    def score(self, measured: Sequence[Any]) -> float:
        classes = sorted({own for picture in measured for own in picture})
        if not classes:
            return np.nan
        evaluation = _evaluation()
        evaluation.params.imgIds = list(range(len(measured)))
        evaluation.params.catIds = classes
        evaluation._paramsEval = copy.copy(evaluation.params)
        evaluation.evalImgs = [picture.get(own) for own in classes for picture in measured]
        with contextlib.redirect_stdout(io.StringIO()):
            evaluation.accumulate()
        precisions = evaluation.eval["precision"]
        return round(float(precisions[precisions >= 0].mean()), 12) if (precisions >= 0).any() else np.nan


def _needed(matches: Mapping[str, Any]) -> dict[str, Any]:
    return {key: matches[key] for key in ("dtScores", "dtMatches", "dtIgnore", "gtIgnore")}


def _evaluation() -> Any:
    from pycocotools.cocoeval import COCOeval

    evaluation = COCOeval(iouType="bbox")
    evaluation.params.areaRng = evaluation.params.areaRng[:1]
    evaluation.params.maxDets = [100]
    return evaluation


def _pictures(value: Any) -> Sequence[Any]:
    return [value] if isinstance(value, Mapping) else value


def _fields(picture: Any, *, scored: bool) -> dict[str, np.ndarray]:
    if not isinstance(picture, Mapping) or "boxes" not in picture or (scored and "scores" not in picture):
        raise ValueError("it needs a dict of boxes, scores and labels for each picture. Make those with --postprocess")
    boxes = np.asarray(picture["boxes"], np.float64).reshape(-1, 4)
    scores = np.asarray(picture.get("scores", np.ones(len(boxes))), np.float64).reshape(len(boxes))
    return {"boxes": boxes, "scores": scores, "labels": np.reshape(picture.get("labels", 0 * scores), len(boxes))}


def _as_coco(fields: Mapping[str, np.ndarray]) -> Any:
    from pycocotools.coco import COCO

    annotations: list[dict[str, Any]] = []
    for (left, top, right, bottom), score, label in zip(*fields.values(), strict=True):
        box = {"bbox": [left, top, right - left, bottom - top], "area": abs((right - left) * (bottom - top))}
        place = {"id": len(annotations) + 1, "image_id": 0, "category_id": int(label), "iscrowd": 0}
        annotations.append({**box, **place, "score": score})
    coco = COCO()
    coco.dataset = {"images": [{"id": 0}], "annotations": annotations, "categories": []}
    coco.createIndex()
    return coco
