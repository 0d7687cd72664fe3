"""Lets a model take uint8 pixels, and normalizes them on the chip."""

from dataclasses import replace

import numpy as np

from lite_mlu.expansions.emitter import Call, Emitter, Value, expands
from lite_mlu.feeds import in_use
from lite_mlu.network import Input, Network, SourceOp, checked, distinct
from lite_mlu.options import ImageInput
from mlu_sim.dtypes import FLOAT32, UINT8, is_float
from mlu_sim.errors import Error

_TO_NHWC, _TO_NCHW = (0, 2, 3, 1), (0, 3, 1, 2)
_CHANNEL_COUNTS = (1, 3, 4)


def takes_channels_last(spec: Input) -> bool:
    shape = spec.shape or (None,) * 4
    return shape[1] not in _CHANNEL_COUNTS and shape[3] in _CHANNEL_COUNTS


def with_image_input(network: Network, image: ImageInput) -> Network:
    found = [
        spec
        for spec in in_use(network.inputs)
        if len(spec.shape or ()) == 4 and is_float(spec.dtype) and image.name in (None, spec.name)
    ]
    if len(found) != 1:
        named = f" called {image.name!r}" if image.name else ""
        raise Error(
            f"The model has {len(found)} float inputs with four axes{named}; image_input needs one."
        )
    (spec,) = found
    assert spec.shape
    own = "NHWC" if takes_channels_last(spec) else "NCHW"
    there, back = {
        ("NCHW", "NHWC"): (_TO_NCHW, _TO_NHWC),
        ("NHWC", "NCHW"): (_TO_NHWC, _TO_NCHW),
    }.get((own, image.layout), ((0, 1, 2, 3),) * 2)
    taken = [name for op in network.operators for name in op.outputs]
    normal = distinct([*taken, *network.constants, f"{spec.name}/normalized"])[-1]
    attributes = {"image": image, "order": there, "to": spec.dtype}
    first = SourceOp(
        "first_conv", "first_conv", "lite.Normalize", 1, (spec.name,), (normal,), attributes
    )

    def renamed(name: str) -> str:
        return normal if name == spec.name else name

    if any(spec.name in op.captured for op in network.operators):
        raise Error(f"A subgraph reads {spec.name!r}, so it cannot be an image input.")
    pixels = replace(
        spec,
        dtype=UINT8 if image.uint8 else spec.dtype,
        shape=tuple(spec.shape[axis] for axis in back),
    )
    return checked(
        replace(
            network,
            inputs=tuple(pixels if other is spec else other for other in network.inputs),
            outputs={label: renamed(name) for label, name in network.outputs.items()},
            operators=(
                first,
                *(replace(op, inputs=tuple(map(renamed, op.inputs))) for op in network.operators),
            ),
        )
    )


@expands("lite.Normalize")
def normalize(g: Emitter, op: Call) -> Value:
    image: ImageInput = op.get("image")
    channels = op[0].shape[image.layout.index("C")]
    if {len(image.mean), len(image.std)} - {1, channels}:
        raise Error(f"The mean and the std need one value, or one for each of {channels} channels.")
    shape = (-1, 1, 1) if image.layout == "NCHW" else (-1,)
    mean, std = (np.array(values, FLOAT32).reshape(shape) for values in (image.mean, image.std))
    normal = g("Div", g("Sub", g("Cast", op[0], to=FLOAT32), mean), std)
    return g("Transpose", g("Cast", normal, to=op.get("to")), perm=op.get("order"))
