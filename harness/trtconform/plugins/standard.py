"""Reference functions for plugins that come with TensorRT."""

import numpy as np

from trtconform.plugins.plugin import Plugin

_MOST_CANDIDATES = 5000
"""The plugin looks at only so many of an image's highest scores."""


def efficient_nms(
    boxes: np.ndarray,
    scores: np.ndarray,
    anchors: np.ndarray | None = None,
    *,
    score_threshold: float,
    iou_threshold: float,
    max_output_boxes: int,
    background_class: int = -1,
    score_activation: int = 0,
    box_coding: int = 0,
    class_agnostic: int = 0,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """What ``EfficientNMS_TRT`` computes: each image's count of detections, and their boxes, scores and classes.

    The rows after an image's detections are zero. The plugin leaves the order of equal scores open.
    """
    batch, count, classes = scores.shape
    corners = _corners(boxes if boxes.ndim == 4 else boxes[:, :, None], anchors, by_centre=bool(box_coding))
    corners = np.broadcast_to(corners, (batch, count, classes, 4)).reshape(batch, count * classes, 4)
    ranking = scores.reshape(batch, count * classes)
    confidence = 1 / (1 + np.exp(-ranking)) if score_activation else ranking
    labels = np.arange(count * classes) % classes
    eligible = (confidence >= score_threshold) & ~np.isin(labels, background_class)
    groups = np.zeros_like(labels) if class_agnostic else labels

    counts = np.zeros((batch, 1), np.int32)
    found_boxes = np.zeros((batch, max_output_boxes, 4), boxes.dtype)
    found_scores = np.zeros((batch, max_output_boxes), scores.dtype)
    found_classes = np.zeros((batch, max_output_boxes), np.int32)
    for image in range(batch):
        order = np.argsort(-ranking[image], kind="stable")
        candidates = order[eligible[image, order]][:_MOST_CANDIDATES]
        kept: list[int] = []
        while candidates.size and len(kept) < max_output_boxes:
            kept.append(best := candidates[0])
            others = candidates[1:]
            overlapping = _iou(corners[image, best], corners[image, others]) >= iou_threshold
            candidates = others[~(overlapping & (groups[others] == groups[best]))]
        counts[image] = len(kept)
        found_boxes[image, : len(kept)] = corners[image, kept]
        found_scores[image, : len(kept)] = confidence[image, kept]
        found_classes[image, : len(kept)] = labels[kept]
    return counts, found_boxes, found_scores, found_classes


def _corners(boxes: np.ndarray, anchors: np.ndarray | None, *, by_centre: bool) -> np.ndarray:
    """Boxes of [batch, count, classes, 4], decoded, as two corners each."""
    if not by_centre:
        return boxes if anchors is None else _in_order(boxes) + _in_order(anchors[:, :, None])
    centres, sizes = np.split(boxes, 2, axis=-1)
    if anchors is not None:
        anchor_centres, anchor_sizes = np.split(anchors[:, :, None], 2, axis=-1)
        centres = centres * anchor_sizes + anchor_centres
        sizes = anchor_sizes * np.exp(sizes)
    return np.concatenate([centres - sizes / 2, centres + sizes / 2], axis=-1)


def _in_order(boxes: np.ndarray) -> np.ndarray:
    first, second = np.split(boxes, 2, axis=-1)
    return np.concatenate([np.minimum(first, second), np.maximum(first, second)], axis=-1)


def _iou(box: np.ndarray, others: np.ndarray) -> np.ndarray:
    box = _in_order(box)
    others = _in_order(others)
    shared = (np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2])).clip(0).prod(axis=-1)
    union = (box[2:] - box[:2]).prod() + (others[:, 2:] - others[:, :2]).prod(axis=-1) - shared
    return np.divide(shared, union, out=np.zeros_like(shared), where=union > 0)


EFFICIENT_NMS = Plugin("EfficientNMS_TRT", reference=efficient_nms)
STANDARD = (EFFICIENT_NMS,)
"""Every process knows these. TensorRT has their creators, and TensorRT-RTX has not."""
