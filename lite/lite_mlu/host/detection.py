"""Paddle's detection operators, which ONNX has no form for."""

import math
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from mlu_sim.dtypes import FLOAT32, INT32, Array, Shape

Attributes: TypeAlias = Mapping[str, Any]


def prior_boxes(attributes: Attributes, grid: Shape, image: Shape) -> list[Array]:
    """Anchors as corners relative to the image, [height, width, anchor, 4], and their variances."""
    ratios = [1.0]
    for ratio in attributes["aspect_ratios"]:
        if all(abs(ratio - known) >= 1e-6 for known in ratios):
            ratios += [ratio, 1 / ratio] if attributes["flip"] else [ratio]
    sizes = []
    for i, least in enumerate(attributes["min_sizes"]):
        shaped = [(least * math.sqrt(ratio), least / math.sqrt(ratio)) for ratio in ratios]
        large = [(math.sqrt(least * most),) * 2 for most in attributes["max_sizes"][i : i + 1]]
        place = 1 if attributes["min_max_aspect_ratios_order"] else len(shaped)
        sizes += shaped[:place] + large + shaped[place:]
    steps = np.array([attributes["step_w"], attributes["step_h"]])
    steps = steps if steps.all() else np.divide(image, grid)[::-1]
    cells = np.stack(np.meshgrid(np.arange(grid[1]), np.arange(grid[0])), -1)[:, :, None]
    centres = (cells + attributes["offset"]) * steps
    halves = np.array(sizes) / 2
    boxes = np.concatenate([centres - halves, centres + halves], -1) / (image[::-1] * 2)
    boxes = np.clip(boxes, 0, 1) if attributes["clip"] else boxes
    return [
        boxes.astype(FLOAT32),
        np.broadcast_to(attributes["variances"], boxes.shape).astype(FLOAT32),
    ]


def _box_coder(
    attributes: Attributes, priors: Array, variance: Array | None, targets: Array
) -> list[Array]:
    extra = 0 if attributes["box_normalized"] else 1
    if variance is None:
        variance = np.array([attributes["variance"]], priors.dtype)
    size = priors[:, 2:] - priors[:, :2] + extra
    centre = priors[:, :2] + size / 2
    if attributes["code_type"] == "encode_center_size":
        low, high = targets[:, None, :2], targets[:, None, 2:]
        coded = [((low + high) / 2 - centre) / size, np.log(np.abs((high - low + extra) / size))]
        return [np.concatenate(coded, -1) / variance]
    if attributes["axis"]:
        size = size[:, None]
        centre = centre[:, None]
        variance = variance[:, None]
    scaled = targets * variance
    centre = scaled[..., :2] * size + centre
    half = np.exp(scaled[..., 2:]) * size / 2
    return [np.concatenate([centre - half, centre + half - extra], -1)]


def _yolo_box(attributes: Attributes, x: Array, image_sizes: Array) -> list[Array]:
    anchors = np.reshape(attributes["anchors"], (-1, 1, 1, 2))
    batch, _, height, width = x.shape
    count = len(anchors)

    def sigmoid(value: Array) -> Array:
        return np.asarray(1 / (1 + np.exp(-value)))

    overlap, x = np.split(x, [count * bool(attributes["iou_aware"])], 1)
    fields = x.reshape(batch, count, -1, height, width).transpose(0, 1, 3, 4, 2)
    confidence = sigmoid(fields[..., 4:5])
    if overlap.size:
        share = attributes["iou_aware_factor"]
        confidence = confidence ** (1 - share) * sigmoid(overlap)[..., None] ** share
    stretch = attributes["scale_x_y"]
    grid = np.array([width, height])
    pixels = image_sizes[:, None, None, None, ::-1]
    cells = np.stack(np.meshgrid(np.arange(width), np.arange(height)), -1)
    centre = (cells + sigmoid(fields[..., :2]) * stretch - (stretch - 1) / 2) * pixels / grid
    half = np.exp(fields[..., 2:4]) * anchors * pixels / (grid * attributes["downsample_ratio"]) / 2
    low = centre - half
    high = centre + half
    if attributes["clip_bbox"]:
        low = np.maximum(low, 0)
        high = np.minimum(high, pixels - 1)
    results = np.concatenate([low, high], -1), confidence * sigmoid(fields[..., 5:])
    kept = confidence >= attributes["conf_thresh"]
    return [
        np.where(kept, r, 0).reshape(batch, count * height * width, -1).astype(x.dtype)
        for r in results
    ]


def _suppress(attributes: Attributes, boxes: Array, scores: Array) -> list[int]:
    """The boxes of one class that no better box overlaps too much, best first."""
    order = np.argsort(-scores, kind="stable")
    order = order[scores[order] > attributes["score_threshold"]]
    if attributes["nms_top_k"] > -1:
        order = order[: attributes["nms_top_k"]]
    extra = 0 if attributes["normalized"] else 1
    sides = boxes[:, 2:] - boxes[:, :2]
    areas = (sides + extra).prod(1) * (sides >= 0).all(1)
    threshold, decay = attributes["nms_threshold"], attributes["nms_eta"]
    kept: list[int] = []
    for index in order.tolist():
        box, others = boxes[index], boxes[kept]
        common = np.minimum(others[:, 2:], box[2:]) - np.maximum(others[:, :2], box[:2])
        shared = (common + extra).prod(1) * (common >= 0).all(1)
        if not (shared / (areas[kept] + areas[index] - shared) > threshold).any():
            kept.append(index)
            threshold *= decay if decay < 1 and threshold > 0.5 else 1
    return kept


def _multiclass_nms(attributes: Attributes, boxes: Array, scores: Array) -> list[Array]:
    """Rows of (label, score, corners), each row's box, and the number of rows for each image."""
    rows = []
    indices = []
    counts = []
    for image, (own_boxes, own_scores) in enumerate(zip(boxes, scores, strict=True)):
        found = [
            (label, index)
            for label, row in enumerate(own_scores)
            if label != attributes["background_label"]
            for index in _suppress(attributes, own_boxes, row)
        ]
        if -1 < attributes["keep_top_k"] < len(found):
            best = np.argsort([-own_scores[pair] for pair in found], kind="stable")
            found = [found[i] for i in sorted(best[: attributes["keep_top_k"]])]
        rows += [[label, own_scores[label, i], *own_boxes[i]] for label, i in found]
        indices += [image * len(own_boxes) + index for _, index in found]
        counts.append(len(found))
    out = np.array(rows, boxes.dtype).reshape(-1, 6)
    if not rows and attributes["marks_nothing_found"]:
        out = np.full((1, 1), -1, boxes.dtype)
    return [out, np.array(indices, INT32).reshape(-1, 1), np.array(counts, INT32)]


def _box_coder_shapes(_: Attributes, priors: Shape, *rest: Shape) -> list[Shape]:
    return [rest[-1] if len(rest[-1]) == 3 else (rest[-1][0], priors[0], 4)]


def _yolo_box_shapes(attributes: Attributes, x: Shape, _: Shape) -> list[Shape]:
    boxes = len(attributes["anchors"]) // 2 * x[2] * x[3]
    return [(x[0], boxes, 4), (x[0], boxes, attributes["class_num"])]


KERNELS: dict[str, Callable[..., list[Array]]] = {
    "host.BoxCoder": _box_coder,
    "host.YoloBox": _yolo_box,
    "host.MulticlassNms": _multiclass_nms,
}
# The results' shapes, where they do not depend on data.
SHAPES: dict[str, Callable[..., list[Shape]]] = {
    "host.BoxCoder": _box_coder_shapes,
    "host.YoloBox": _yolo_box_shapes,
}
