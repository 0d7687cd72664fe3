"""The error of each layer against the host: what it adds alone, and what has built up so far."""

from __future__ import annotations

import logging
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from lite_mlu.data.feeds import conform
from lite_mlu.model import Model
from lite_mlu.network import SourceOp
from lite_mlu.planning.planner import Planner
from lite_mlu.planning.precision.filters import Filter
from lite_mlu.planning.precision.rounding import Site
from lite_mlu.quantization.unrounded import SATURATED, UNROUNDED
from lite_mlu.reports.display import ShownAsPage
from lite_mlu.reports.report import Report
from lite_mlu.reports.units import EXACT_DB
from mlu_bridges.graph.constants import Constant
from mlu_sim.dtypes import FLOAT64, Array, is_float, value_range

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Distance:
    sqnr_db: float
    cosine: float

    @property
    def relative_error(self) -> float:
        return 0.0 if self.sqnr_db == EXACT_DB else float(10 ** (-self.sqnr_db / 20))


@dataclass(frozen=True)
class LayerError:
    name: str
    type: str
    alone: Distance  # given the reference's inputs
    so_far: Distance
    saturated: float  # the share of the values that its quantizer clips


@dataclass(frozen=True)
class Comparison(ShownAsPage):
    layers: list[LayerError]  # the worst first
    outputs: dict[str, Distance]
    order: list[str]  # the layers as they run
    report: Report

    def to_dict(self) -> dict[str, Any]:
        outputs = {name: asdict(distance) for name, distance in self.outputs.items()}
        layers = list(map(asdict, self.layers))
        return self.report.to_dict() | {"comparison": {"outputs": outputs, "layers": layers}}


def distance(got: Array, want: Array) -> Distance:
    if got.shape != want.shape:
        return Distance(-EXACT_DB, 0.0)
    a, b = (array.astype(FLOAT64).ravel() for array in (got, want))
    # Equal infinities and NaNs are no error, and masks that are all but infinite are no signal.
    kept = ~(((a == b) & (np.abs(b) > 1e30)) | (np.isnan(a) & np.isnan(b)))
    a = a[kept]
    b = b[kept]
    if (a == b).all():
        return Distance(EXACT_DB, 1.0)
    with np.errstate(all="ignore"):
        if not is_float(got.dtype) and is_float(want.dtype):  # codes: the zero point is no signal
            a = a - b.mean()
            b = b - b.mean()
        sqnr = 10 * np.log10(b @ b / ((a - b) @ (a - b)))
        cosine = a @ b / np.sqrt((a @ a) * (b @ b))
    sqnr = np.clip(np.nan_to_num(sqnr, nan=-EXACT_DB), -EXACT_DB, EXACT_DB)
    return Distance(float(sqnr), float(cosine) if math.isfinite(cosine) else 0.0)


def _is_numeric(value: object) -> bool:
    return isinstance(value, np.ndarray) and (value.dtype.kind in "biu" or is_float(value.dtype))


def compare(model: Model, feeds: Mapping[str, Any]) -> Comparison:
    """The reference is the model on the host, with its quantizers' rounding taken out."""
    model = model.runnable
    arrays = conform(model.network.inputs, feeds)
    network = model.network
    taps = frozenset(name for op in network.operators for name in op.outputs if name)
    twin = model.host_twin(taps=taps, overrides=UNROUNDED, taps_watched=True)
    reference, _, operands = twin.run(arrays)
    actual, plans, _ = Planner(network, replace(model.strategy, taps=taps)).run(arrays)
    constants = {name: value for name, value in network.constants.items() if name not in arrays}
    constants |= {
        n: s for plan in plans for n, s in plan.results.items() if isinstance(s, Constant)
    }
    watched = {site: own[-1] for site, own in operands.items()}
    filters = {site: own for plan in plans for site, own in plan.filters.items()}
    reference = arrays | reference
    actual = arrays | actual
    layers = []
    for number, op in enumerate(network.operators, 1):
        computed = [
            name for name in op.outputs if name not in constants and _is_numeric(actual.get(name))
        ]
        if computed:
            _log.info("Comparing layer %d of %d", number, len(network.operators))
            # The largest result is the main one: a quantizer may also give its scale.
            out = max(computed, key=lambda name: actual[name].size)
            inputs = {
                n: _stored_like(reference[n], actual[n]) for n in op.reads if n not in constants
            }
            alone = _alone(model, op, out, inputs, constants)
            so_far = distance(actual[out], reference[out])
            layers.append(
                LayerError(op.name, op.type, alone, so_far, _saturated(model, op, watched, filters))
            )
    outputs = {
        label: distance(actual[name], reference[name])
        for label, name in network.outputs.items()
        if _is_numeric(actual[name])
    }
    worst_first = sorted(layers, key=lambda layer: layer.alone.sqnr_db)
    return Comparison(
        worst_first, outputs, [layer.name for layer in layers], model.run(arrays).report
    )


def _stored_like(exact: Any, actual: Any) -> Any:
    """The reference's value in the type that the chip holds it in."""
    if not _is_numeric(exact) or exact.dtype == actual.dtype:
        return exact
    rounded = (
        exact if is_float(actual.dtype) else np.clip(np.rint(exact), *value_range(actual.dtype))
    )
    return np.asarray(rounded).astype(actual.dtype)


def _alone(
    model: Model,
    op: SourceOp,
    out: str,
    inputs: Mapping[str, Any],
    constants: Mapping[str, Constant],
) -> Distance:
    own = {name: constants[name] for name in op.reads if name in constants}
    network = replace(model.network, operators=(op,), outputs={out: out}, constants=own)
    strategies = model.strategy, model.host_twin(overrides=UNROUNDED).strategy
    return distance(
        *(Planner(network, strategy).run(inputs).values[out] for strategy in strategies)
    )


def _saturated(
    model: Model, op: SourceOp, watched: Mapping[Site, Array], filters: Mapping[Site, Filter]
) -> float:
    clipped = watched.get(Site(op.name, SATURATED))
    entry = model.strategy.recipe.scales.get(
        (op.name, "x", str(model.strategy.precision.of(op.name)))
    )
    x = watched.get(Site(op.name, "x"))
    if clipped is None and entry and x is not None:
        filter_ = filters.get(Site(op.name, "w"))
        if entry.factors and filter_ and filter_.channel_axis is not None:
            x = np.moveaxis(x, filter_.channel_axis, -1) / np.array(entry.factors, x.dtype)
        clipped = (x < entry.low) | (x > entry.high)
    return float(clipped.mean()) if clipped is not None and clipped.size else 0.0
