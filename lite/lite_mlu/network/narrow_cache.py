"""Gives a decoder a cache of codes, with a scale for each token and head beside each entry."""

from collections.abc import Iterator
from dataclasses import replace

from lite_mlu.network.decoder import JOIN_CODES, ROUND_ROWS, TOKEN_AXIS, WIDEN_ROWS, Decoder
from lite_mlu.network.ir import Input, Network, SourceOp, checked
from mlu_sim.dtypes import BFLOAT16, FLOATS
from mlu_sim.errors import Error
from mlu_sim.formats import Format

_SCALE_TYPE = BFLOAT16
_SCALES = "_scale"  # after the name of an entry


def with_narrow_cache(network: Network, to: Format) -> Network:
    decoder = Decoder.of(network)
    if decoder is None or decoder.open_size:
        raise Error(f"{network.source} has no cache that could be kept in {to}.")
    pasts = {network.outputs[present]: past for past, present in decoder.cache.items()}
    inputs = [own for spec in network.inputs for own in _inputs(spec, decoder, to)]
    operators: list[SourceOp] = []
    for op in network.operators:
        past = next((pasts[name] for name in op.outputs if name in pasts), None)
        read = decoder.cache.keys() & op.reads
        if past and _appends(op, decoder.inputs[past]):
            operators += _rounded_append(op, decoder.inputs[past], to)
        elif past or (read and op.kind != "Shape"):
            raise Error(
                f"The cache of {network.source} cannot be kept in {to}: that needs a Concat of "
                f"each past and its new tokens, and {op} uses it otherwise."
            )
        else:
            operators.append(op)
    outputs = dict(network.outputs)
    for present in decoder.cache.values():
        real = network.outputs[present]
        outputs |= {present: f"{real}/codes", present + _SCALES: f"{real}/scales"}
    return checked(
        replace(network, inputs=tuple(inputs), outputs=outputs, operators=tuple(operators))
    )


def _inputs(spec: Input, decoder: Decoder, to: Format) -> Iterator[Input]:
    if spec.name not in decoder.cache or not spec.shape:
        yield spec
        return
    yield replace(spec, dtype=to.element)
    yield replace(spec, name=spec.name + _SCALES, dtype=_SCALE_TYPE, shape=(*spec.shape[:-1], 1))


def _appends(op: SourceOp, past: Input) -> bool:
    is_concat = op.kind == "Concat" and op.attributes["axis"] % 4 == TOKEN_AXIS
    return is_concat and len(op.inputs) == 2 and op.inputs[0] == past.name and past.dtype in FLOATS


def _rounded_append(concat: SourceOp, past: Input, to: Format) -> list[SourceOp]:
    """The concat's result stays, as the values that the codes stand for."""
    (real,), new = concat.outputs, concat.inputs[1]
    new_codes, new_scales, codes, scales = (
        f"{real}/{part}" for part in ("new_codes", "new_scales", "codes", "scales")
    )

    def ours(
        kind: str, name: str, inputs: tuple[str, ...], *outputs: str, **attributes: object
    ) -> SourceOp:
        type_ = kind.removeprefix("lite.")
        return SourceOp(f"{concat.name}.{name}", type_, kind, 1, inputs, outputs, attributes)

    return [
        ours(
            ROUND_ROWS,
            "round",
            (new,),
            new_codes,
            new_scales,
            to=to.element,
            scale_type=_SCALE_TYPE,
        ),
        replace(concat, kind=JOIN_CODES, inputs=(past.name, new_codes), outputs=(codes,)),
        replace(
            concat,
            name=f"{concat.name}.scales",
            inputs=(past.name + _SCALES, new_scales),
            outputs=(scales,),
        ),
        ours(WIDEN_ROWS, "widen", (codes, scales), real, to=past.dtype),
    ]
