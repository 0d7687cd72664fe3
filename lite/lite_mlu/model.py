"""A loaded model: run it, or estimate its cycles."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from lite_mlu.data.feeds import complete_shapes, conform, mismatch
from lite_mlu.frontends.archive import write_archive
from lite_mlu.frontends.host_rules import reason_to_hold
from lite_mlu.frontends.onnx_writing import write_onnx
from lite_mlu.frontends.scale_table import write_scales
from lite_mlu.host.runner import can_run
from lite_mlu.network import Input, Network, SourceOp
from lite_mlu.network.decoder import MASK, Decoder
from lite_mlu.network.image_input import with_image_input
from lite_mlu.network.ir import in_use
from lite_mlu.network.narrow_cache import with_narrow_cache
from lite_mlu.network.options import Options
from lite_mlu.planning.export import as_onnx, with_narrow_weights
from lite_mlu.planning.known import Known
from lite_mlu.planning.plan import Outcome, Plan
from lite_mlu.planning.planner import NEEDS_CALIBRATION, Planner
from lite_mlu.planning.precision.clipping import worst_clipping
from lite_mlu.planning.precision.rounding import Recipe
from lite_mlu.planning.spreading import check_spread
from lite_mlu.planning.steps import Step
from lite_mlu.planning.walk.walker import Strategy
from lite_mlu.reporting import report_of
from lite_mlu.reports.report import Report
from mlu_bridges.registry import converters
from mlu_sim.dtypes import Array, Shape
from mlu_sim.errors import Error
from mlu_sim.formats import FORMATS
from mlu_sim.isa.index import ceil_div

_DEFAULT_PROMPT = 16  # tokens
_EXAMINED_ITEMS = 2


@dataclass(frozen=True)
class Result:
    outputs: dict[str, Array]
    report: Report


class Model:
    """Made by `lite_mlu.load`. It builds for each new shape, and is safe to share among threads."""

    def __init__(
        self, network: Network, options: Options, default_shapes: Mapping[str, Shape] | None = None
    ) -> None:
        options.parallelism.check(options.chip)
        self.original, self.options = network, options
        self.default_shapes = dict(default_shapes or network.example_shapes or {})
        is_decoder = Decoder.of(network) is not None
        precision = options.for_bridges(is_decoder=is_decoder)
        precision = replace(precision, has_weights=network.has_weights)
        recipe, wanted = Recipe.of(options, precision), precision.default
        if network.in_floats and wanted and not wanted.has_scales:
            recipe = replace(recipe, storage=None)  # its activations are in that format anyway
            network = replace(network.in_floats(wanted.element), source=network.source)
        if cache := FORMATS.get(options.cache):
            network = with_narrow_cache(network, cache)
        self.network = (
            with_image_input(network, options.image_input) if options.image_input else network
        )
        self.default_shapes = self.default_shapes or self._short_prompt
        self.strategy = Strategy(
            options.chip,
            precision,
            partial(reason_to_hold, options.host_rules),
            options.min_subgraph_size,
            techniques=options.techniques,
            parallelism=options.parallelism,
            pins=options.pins,
            recipe=recipe,
            expert_skew=options.expert_skew,
            is_decoder=is_decoder,
        )
        self._planner = Planner(self.network, self.strategy)
        self._examined: set[tuple[Shape, ...]] = set()

    @cached_property
    def _short_prompt(self) -> dict[str, Shape]:
        """The shapes that a decoder takes unless it is given others."""
        decoder = self._decoder
        if decoder is None or decoder.open_size:
            return {}
        prompt = decoder.shapes(batch=1, past=0, new=_DEFAULT_PROMPT)
        return {} if any(mismatch(spec, prompt[spec.name]) for spec in self.inputs) else prompt

    @property
    def guesses_its_prompt(self) -> bool:
        return bool(self.default_shapes) and self.default_shapes == self._short_prompt

    @property
    def inputs(self) -> tuple[Input, ...]:
        """Those that have to be given. One with a default value may be fed too."""
        return tuple(in_use(self.network.inputs))

    @property
    def output_names(self) -> list[str]:
        return list(self.network.outputs)

    @property
    def builds(self) -> int:
        """How many subgraphs have been built so far."""
        return self._planner.builds.count

    def with_options(self, **changes: Any) -> Model:
        """The same network and weights, with some of its `options` changed."""
        return Model(self.original, self.options.changed(**changes), self.default_shapes)

    @property
    def runnable(self) -> Model:
        """Itself, or for a model of the hub one whose weights have been fetched."""
        return self._fetched if self.original.with_weights else self

    @cached_property
    def _fetched(self) -> Model:
        assert self.original.with_weights
        return Model(self.original.with_weights(), self.options, self.default_shapes)

    def run(self, feeds: Mapping[str, Any]) -> Result:
        arrays = conform(self.network.inputs, feeds)
        shapes = {name: array.shape for name, array in arrays.items()}
        values, plans, _ = self.runnable.outcome(arrays)
        self._warn_of_clipping(arrays)
        outputs = {}
        taken = set(map(id, arrays.values()))
        for label, name in self.network.outputs.items():
            if name not in values:
                raise Error(f"The output {label!r} is one that lite-mlu does not compute.")
            value = values[name]
            # An output that is an input, a constant or another output gets memory of its own.
            shared = isinstance(value, np.ndarray) and (
                id(value) in taken or not value.flags.writeable
            )
            outputs[label] = value.copy() if shared else value
            taken.add(id(value))
        return Result(outputs, self.report_of(plans, shapes))

    def _warn_of_clipping(self, arrays: Mapping[str, Array]) -> None:
        """It takes a float run on the host, so it looks at a few items, once for each shape."""
        shapes = tuple(array.shape for array in arrays.values())
        usual, strategy = self.options.clipping, self.strategy
        if usual is None or not self.options.formats or shapes in self._examined:
            return
        self._examined.add(shapes)
        if items := self.items_in(arrays):
            step = ceil_div(items, _EXAMINED_ITEMS)
            arrays = {name: array[::-step].copy() for name, array in arrays.items()}
        run = self.runnable.host_twin(taps_watched=True).run(arrays)
        if warning := worst_clipping(run, strategy.recipe, strategy.precision).warning(usual):
            warnings.warn(warning, stacklevel=3)

    def items_in(self, arrays: Mapping[str, Array]) -> int | None:
        """The size of the batch, if a part of it could run alone."""
        lengths = {array.shape[:1] for array in arrays.values()}
        if len(lengths) != 1 or not (length := lengths.pop()):
            return None
        fewer = {name: (max(length[0] - 1, 1), *array.shape[1:]) for name, array in arrays.items()}
        try:
            self.shapes({name: (1, *shape[1:]) for name, shape in fewer.items()})
            if length[0] > 1:  # many a model that declares a free batch works for one size alone
                self._twin.first_plan(self._known(fewer))
        except Error:
            return None
        return int(length[0])

    @cached_property
    def _twin(self) -> Planner:
        return self.host_twin()

    def outcome(self, arrays: Mapping[str, Array]) -> Outcome:
        """Of a run on inputs that have their declared types, without its report."""
        shapes = {name: array.shape for name, array in arrays.items()}
        with self._explaining(shapes):
            self._planner.check_runnable()
            step = self.step(shapes)
            outcome = step.run_once(arrays) if step else self._planner.run(arrays)
            if step:
                self._planner.trim_host_memory(outcome.plans)
        check_spread(outcome.plans, self.options.parallelism)
        return outcome

    def estimate(self, shapes: Mapping[str, Sequence[int]] | None = None) -> Report:
        """The report that a run would give, without any arithmetic."""
        complete = self.shapes(shapes)
        step = self.step(complete)
        plan = step.plan_at(complete[MASK][1] - step.bounds.new) if step else self.plan(shapes)
        return self.report_of([plan], complete)

    def step(self, shapes: Mapping[str, Shape]) -> Step | None:
        """A decoder's plan for these shapes, if that serves other lengths of its cache too."""
        return Step.for_run(self._planner, self._decoder, shapes) if self._decoder else None

    def step_for_one_length(self, shapes: Mapping[str, Shape]) -> Step | None:
        assert self._decoder
        return Step.for_one_length(self._planner_without_data, self._decoder, shapes)

    @cached_property
    def _decoder(self) -> Decoder | None:
        return Decoder.of(self.network)

    def shapes(
        self, given: Mapping[str, Sequence[int]] | None = None, guess: int | None = None
    ) -> dict[str, Shape]:
        """A shape for every input: as given, as saved with the model, or as it declares."""
        return complete_shapes(self.network.inputs, given or self.default_shapes, guess)

    @property
    def has_default_shapes(self) -> bool:
        known = (
            spec.shape is not None and all(isinstance(n, int) for n in spec.shape[1:])
            for spec in self.inputs
        )
        return bool(self.default_shapes) or all(known)

    def plans(self, feeds: Mapping[str, Any]) -> list[Plan]:
        """The steps of a run, in one plan more for each shape that depends on data."""
        return self.runnable._planner.run(conform(self.network.inputs, feeds)).plans

    def plan(
        self, shapes: Mapping[str, Sequence[int]] | None = None, or_part: bool = False
    ) -> Plan:
        """The steps of a run. With `or_part`, as far as the shapes do not depend on data."""
        complete = self.shapes(shapes)
        known = self._known(complete)
        with self._explaining(complete):
            plan = self._planner.first_plan(known)
            if or_part or not plan.need_for_data:
                return plan
            without_data = self._planner_without_data.first_plan(known)
        if without_data.need_for_data:
            raise Error(
                f"{plan.need_for_data}, so the cycles cannot be estimated. "
                "Run the model on real inputs instead."
            )
        return without_data

    @cached_property
    def _planner_without_data(self) -> Planner:
        """Leaves to the host what only data could bring to the chip."""
        return Planner(self.network, replace(self.strategy, waits=False), self._planner.builds)

    def save(
        self,
        path: str | os.PathLike[str],
        shapes: Mapping[str, Sequence[int]] | None = None,
        narrow_only: bool = False,
    ) -> None:
        """Write a .lmlu file, with `shapes` as its defaults, or a quantized .onnx file for them.

        With `narrow_only` a .lmlu file, too, holds the quantized model for those shapes alone.
        """
        self.check_calibrated()
        model = self.runnable
        if Path(path).suffix.lower() == ".onnx":
            known = self._known_for_export(shapes, "An .onnx file", "Name a .lmlu file.")
            write_onnx(Path(path), as_onnx(model.network, known, model.strategy))
        elif narrow_only:
            known = self._known_for_export(shapes, "A file of narrow weights", "Save it whole.")
            network, by_tokens = with_narrow_weights(model.network, known, model.strategy)
            write_archive(Path(path), network, self.options.once_quantized(by_tokens), {})
        else:
            defaults = self.shapes(shapes) if shapes else self.default_shapes
            write_archive(Path(path), model.original, self.options, defaults)

    def _known_for_export(
        self, shapes: Mapping[str, Sequence[int]] | None, what: str, remedy: str
    ) -> dict[str, Known]:
        precision = self.strategy.precision
        has_others = precision.weights or precision.is_sparse
        has_others = has_others or any(map(precision.finds_scales, self.options.formats))
        if has_others or not (precision.default and precision.default.is_integer):
            raise Error(f"{what} takes --precision int8 or int16 alone, with calibration. {remedy}")
        return self._known(self.shapes(shapes))

    def _known(self, shapes: Mapping[str, Shape]) -> dict[str, Known]:
        return {i.name: (i.dtype, shapes[i.name]) for i in in_use(self.network.inputs, shapes)}

    @property
    def lacks_scales(self) -> bool:
        return self.strategy.recipe.guesses

    def check_calibrated(self) -> None:
        if self.lacks_scales:
            raise Error(NEEDS_CALIBRATION)

    def save_scales(self, path: str | os.PathLike[str]) -> None:
        """Write the calibrated ranges as a table that `load` takes as `scales`."""
        if not self.options.scales:
            raise Error("There are no scales to save: give calibration data.")
        write_scales(Path(path), self.options.calibration)

    @contextlib.contextmanager
    def _explaining(self, shapes: Mapping[str, Shape]) -> Iterator[None]:
        """Where declared sizes are only hints, an input that departs from them is the suspect."""
        try:
            yield
        except Error as fault:
            hints = filter(None, (mismatch(spec, shapes[spec.name]) for spec in self.inputs))
            raise Error(" ".join([str(fault), *hints])) from fault.__cause__
        except MemoryError:
            raise Error(
                f"This machine has too little memory to simulate {self.network.source}."
            ) from None

    @cached_property
    def _described_options(self) -> dict[str, Any]:
        bulky: dict[str, Any] = {"chip": True, "roundings": {"__all__": {"nudges"}}}
        return self.options.model_dump(mode="json", exclude=bulky)

    def describe(self, shapes: Mapping[str, Shape]) -> dict[str, Any]:
        """What a figure depends on, besides the chip."""
        sizes = {name: list(shape) for name, shape in shapes.items()}
        return {"model": self.network.source, "shapes": sizes, "options": self._described_options}

    def report_of(self, plans: Sequence[Plan], shapes: Mapping[str, Shape]) -> Report:
        return report_of(plans, self.options, self.describe(shapes))

    def host_twin(self, **changes: Any) -> Planner:
        """Runs the same network on the host, as a reference."""
        strategy = Strategy(self.options.chip, held_back=_why_on_the_host)
        return Planner(self.network, replace(strategy, **changes))


def _why_on_the_host(op: SourceOp) -> str | None:
    """What only a user's converter knows has its own float run on the chip for a reference."""
    bridge = converters().get(op.kind)
    is_users = bridge and not bridge.is_built_in and not can_run(op.kind, op.version)
    return None if is_users else "It is the reference."
