"""Follows the growing values through a walk. An operator without a rule ends the attempt."""

import numpy as np

from lite_mlu.expansions.emitter import Value, Values
from lite_mlu.network.decoder import DECODER_ATTENTION, MASK, TOKEN_AXIS, WIDEN_ROWS, Decoder
from lite_mlu.planning.bounded import moves, picking  # noqa: F401  (they register their rules)
from lite_mlu.planning.bounded.bounds import PAST_LENGTH, Bounds
from lite_mlu.planning.bounded.caches import appended
from lite_mlu.planning.bounded.growth import RULES, Growths, Padded, Ring, Visit, shown
from lite_mlu.planning.bounded.sizes import as_sizes
from lite_mlu.planning.walk.function_bodies import function_body, inline
from mlu_bridges.builder import Builder
from mlu_sim.dtypes import INT32

_TAKE_SIZES = ("Shape", "Size", "Range", "ConstantOfShape", "Expand", "Slice", "CastLike")
_OPENED = ("Attention",)  # their definitions take all sizes from their inputs


def begin(
    decoder: Decoder, bounds: Bounds, values: dict[str, Value], builder: Builder
) -> tuple[Growths, dict[str, Value]]:
    """Marks the inputs among the `values`. Also gives what a run feeds besides those, by label."""
    length = (
        builder.const(np.array(bounds.high, INT32))
        if bounds.is_fixed
        else builder.tensor(INT32, ())
    )
    growths = Growths(bounds, Value(length), {values[MASK]: Padded(1)}, {})
    fed = {PAST_LENGTH: growths.past}
    for name in decoder.cache:
        past, window = values[name].tensor, decoder.inputs[name].window
        shape = list(past.shape)
        shape[TOKEN_AXIS] = bounds.places(window)
        fed[name] = state = Value(builder.tensor(past.dtype, shape))
        if window in bounds.rings and window:
            growths.of[values[name]] = Ring(window)
        else:
            builder.layer, builder.layer_type = name, "Slice"
            values[name] = Value(builder.slice(state.tensor, {TOKEN_AXIS: range(bounds.high)}))
            growths.of[values[name]] = Padded(TOKEN_AXIS)
        growths.states[values[name]] = state
    return growths, fed


def follow(visit: Visit) -> Values | None:
    """The operator's results, or None if it can be placed as any other."""
    growths = list(filter(None, map(visit.growth, visit.inputs)))
    if not growths:
        return None
    if present := appended(visit):
        return present
    kind = visit.node.kind
    if any(isinstance(growth, Ring) for growth in growths):
        shown(kind in (DECODER_ATTENTION, WIDEN_ROWS))
    elif visit.bounds.is_fixed:
        return None
    elif results := as_sizes(visit):
        return results
    elif kind in _OPENED and (body := function_body(visit.node, visit.inputs)):
        return inline(body, visit.node, visit.inputs, visit.emit, visit.g.const)
    is_padded = any(isinstance(growth, Padded | Ring) for growth in growths)
    if kind in RULES and (is_padded or kind in _TAKE_SIZES):
        return RULES[kind](visit)
    shown(not is_padded)
    return visit.results([value and visit.as_data(value) for value in visit.inputs])
