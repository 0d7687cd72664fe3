"""What a walk for several lengths has to end with."""

from collections import Counter
from collections.abc import Mapping

from lite_mlu.network.decoder import TOKEN_AXIS
from lite_mlu.planning.bounded.growth import Padded, Ring, Sloped, shown
from lite_mlu.planning.partition import key_of
from lite_mlu.planning.walk.walker import Walk
from mlu_bridges import graph as ops


def checked_paddings(walk: Walk, outputs: Mapping[str, str]) -> dict[str, Padded]:
    """The padding of the results. Each present has to be its past and the new tokens."""
    if not (walk.growths and walk.strategy.step):
        return {}
    decoder, _ = walk.strategy.step
    results = {name: walk.values[name] for name in outputs.values() if name in walk.values}
    results |= {n: v for turn in walk.turns for names, v in turn.outputs.items() for n in names}
    pasts = {walk.fed[past].tensor.name: past for past in decoder.cache}
    givers = Counter(key_of(walk.values[name]) for name in outputs.values() if name in walk.values)
    for op in walk.builder.operators.values():
        if isinstance(op, ops.Append):
            present = results[outputs[decoder.cache[pasts[op.state]]]]
            shown(key_of(present) == op.out and givers[op.out] == 1)
    for past, label in decoder.cache.items():
        present, state = results[outputs[label]], walk.fed[past]
        shown(present.node and (present.dtype, present.shape) == (state.dtype, state.shape))
        growth = walk.growths.of.get(present)
        grows = isinstance(growth, Padded) and (growth.axis, growth.slope) == (TOKEN_AXIS, 1)
        shown(grows or isinstance(growth, Ring) or walk.growths.bounds.is_fixed)
    found = {name: walk.growths.of.get(value) for name, value in results.items()}
    shown(not any(isinstance(growth, Sloped) for growth in found.values()))
    return {name: growth for name, growth in found.items() if isinstance(growth, Padded)}
