"""What the chip would compute in an integer precision, as standard operators on the host."""

from collections.abc import Mapping
from dataclasses import replace

from lite_mlu.model import Model
from lite_mlu.planning.known import Known
from lite_mlu.planning.plan_maker import stored_results
from lite_mlu.planning.planner import Planner
from lite_mlu.planning.precision.rounding import Recipe
from lite_mlu.planning.walk.walker import Strategy
from mlu_bridges.precision import Precision
from mlu_sim.chip import DEFAULT_CHIP, load_chip
from mlu_sim.dtypes import Array
from mlu_sim.formats import FORMATS


def stored_in(model: Model, feeds: Mapping[str, Array]) -> dict[str, int | None]:
    """The results that could stay in int8, on any chip."""
    known: dict[str, Known] = {name: (array.dtype, array.shape) for name, array in feeds.items()}
    strategy = Strategy(load_chip(DEFAULT_CHIP), Precision(FORMATS["int8"]))
    return stored_results(model.network, known, model.network.outputs, strategy)


def on_the_host(model: Model, precision: Precision, recipe: Recipe) -> Planner:
    return model.host_twin(precision=precision, recipe=replace(recipe, on_host=True))
