"""Lets a model take uint8 pixels, and normalizes them on the chip."""

from dataclasses import replace

from lite_mlu.network.ir import Network, SourceOp, checked, distinct, in_use
from lite_mlu.network.options import ImageInput
from mlu_sim.dtypes import UINT8, is_float
from mlu_sim.errors import Error

_TO_NHWC = (0, 2, 3, 1)
_TO_NCHW = (0, 3, 1, 2)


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
    own = "NHWC" if spec.channels_last else "NCHW"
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
