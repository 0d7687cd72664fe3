"""Anchors, which are folded, and the box arithmetic that runs on the host."""

from lite_mlu.expansions.emitter import Emitter, Value
from lite_mlu.expansions.paddle.importer import PaddleCall, imports
from lite_mlu.host.detection import prior_boxes
from mlu_sim.errors import Error


@imports("prior_box")
def prior_box(g: Emitter, op: PaddleCall) -> dict[str, Value]:
    boxes, variances = prior_boxes(op.attributes, op["Input"].shape[2:], op["Image"].shape[2:])
    return {"Boxes": g.const(boxes), "Variances": g.const(variances)}


@imports("box_coder")
def box_coder(g: Emitter, op: PaddleCall) -> Value:
    return g(
        "host.BoxCoder",
        op["PriorBox"],
        op.optional("PriorBoxVar"),
        op["TargetBox"],
        **op.attributes,
    )


@imports("yolo_box")
def yolo_box(g: Emitter, op: PaddleCall) -> dict[str, Value]:
    results = g.many(2, "host.YoloBox", op["X"], op["ImgSize"], **op.attributes)
    return dict(zip(("Boxes", "Scores"), results, strict=True))


@imports("multiclass_nms", "multiclass_nms2", "multiclass_nms3")
def multiclass_nms(g: Emitter, op: PaddleCall) -> dict[str, Value]:
    if op["Scores"].rank != 3 or op["BBoxes"].shape[-1] != 4:
        raise Error("Only scores [image, class, box] with boxes [image, box, 4] are supported.")
    marks = op.type == "multiclass_nms"
    results = g.many(
        3,
        "host.MulticlassNms",
        op["BBoxes"],
        op["Scores"],
        **op.attributes,
        marks_nothing_found=marks,
    )
    return dict(zip(("Out", "Index", "NmsRoisNum"), results, strict=True))
