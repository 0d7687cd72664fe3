"""The attention of the decoders that lite-mlu puts together itself."""

import math
from dataclasses import replace

import numpy as np

from mlu_bridges.builder import Builder
from mlu_bridges.converters.attending import Scores, attend
from mlu_bridges.graph import Node
from mlu_bridges.graph.bands import Band
from mlu_bridges.registry import Op, bridge, valid
from mlu_sim.dtypes import BOOL, FLOAT32
from mlu_sim.formula import apply

_LOWEST = float(np.finfo(FLOAT32).min)


@bridge("lite.Attention")
def decoder_attention(graph: Builder, op: Op) -> Node:
    """From q, k and v as [batch, head, token, width], a mask by item and key, and any sinks.

    The queries are the last of the keys, unless two more inputs give the place of each key and of
    each query in the text. Then `visited` has the node's fields that say what may be skipped.
    With a `value_width`, only that much of each value counts.
    """
    q, k, v, mask = (op[position] for position in range(4))
    batch, _, keys, _ = k.shape
    valid(mask.shape == (batch, keys), f"The attention mask needs the shape {[batch, keys]}.")
    kept = graph.reshape(graph.cast(mask, BOOL), (batch, 1, 1, keys))
    scores = Scores.of(q, k, op.get("scale")).capped(op.get("cap"))
    scores = scores.then(lambda s, kept: apply("select", kept, s, _LOWEST), kept)
    scores = replace(scores, sinks=op.optional(4), useful_width=op.get("value_width"))
    past = 0 if op.optional(5) else keys - q.shape[2]
    window = op.get("window")
    band = Band(past, window - 1 - past if window else None) if op.get("is_causal") else Band()
    if not op.optional(5):
        return attend(graph, q, k, v, scores.masked(graph, band).skipping(band))
    scores = scores.then(
        lambda s, key, query: apply("select", band.holds(key, query), s, -math.inf), op[5], op[6]
    )
    return attend(graph, q, k, v, replace(scores, **op.get("visited")))
