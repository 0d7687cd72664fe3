"""From a command's flags to a loaded model and its inputs."""

import contextlib
from collections.abc import Generator, Iterator, Sequence
from functools import cached_property
from pathlib import Path

import typer

from lite_mlu.cli import tables
from lite_mlu.cli.flags import ChipFlags, CompileFlags, InputFlags, numbers, pairs, tilings
from lite_mlu.cli.outputs import check_outputs
from lite_mlu.cli.progress import note
from lite_mlu.data.batches import holds_pixels, list_data, stream_feeds
from lite_mlu.data.feeds import conform, random_feeds
from lite_mlu.data.files import read_feeds
from lite_mlu.data.images import ImageFormat
from lite_mlu.loading import load
from lite_mlu.model import Model
from lite_mlu.network import Input
from lite_mlu.network.options import ImageInput
from lite_mlu.pages.wording import Origin
from lite_mlu.quantization.widening import widen
from mlu_sim.dtypes import Array, Shape
from mlu_sim.errors import Error
from mlu_sim.sources import note_source

_JUDGED_BYTES = 16 << 20  # of the calibration data, for --max-error


def image_format(flags: InputFlags) -> ImageFormat:
    size = numbers(flags.size.replace("x", ","), int, "--size") if flags.size else ()
    if flags.size and (len(size) not in (1, 2) or min(size) < 1):
        raise typer.BadParameter("It takes one or two positive numbers.", param_hint="--size")
    mean, std = numbers(flags.mean, float, "--mean"), numbers(flags.std, float, "--std")
    return ImageFormat((size[0], size[-1]) if size else None, mean, std, flags.bgr)


def _named_files(flags: InputFlags, inputs: Sequence[Input]) -> Iterator[tuple[str | None, Path]]:
    for item in flags.files or ():
        # Both a name and a path may hold '=', so look for a name that the model has.
        name = next((spec.name for spec in inputs if item.startswith(f"{spec.name}=")), None)
        if name is None and "=" in item and not Path(item).exists():
            name = item.partition("=")[0]
        yield name, Path(item[len(name) + 1 :] if name else item).expanduser()


def given_feeds(flags: InputFlags, inputs: Sequence[Input]) -> dict[str, Array]:
    feeds: dict[str, Array] = {}
    for name, path in _named_files(flags, inputs):
        feeds |= read_feeds(path, inputs, name, image_format(flags))
    return conform(inputs, feeds)


def seeded_feeds(inputs: Sequence[Input], shapes: dict[str, Shape]) -> dict[str, Array]:
    note("No --input was given, so the inputs are seeded random data.")
    return random_feeds(inputs, shapes)


class Job:
    def __init__(
        self,
        path: Path,
        chip: ChipFlags,
        how: CompileFlags,
        data: InputFlags,
        outputs: Sequence[Path | None],
    ) -> None:
        self.path, self.chip, self.how, self.data = path, chip, how, data
        self._outputs = [*outputs, how.save_scales]
        check_outputs(*self._outputs)

    def _check_files(self, model: Model) -> None:
        """Loading has shown which files the model has, and what its inputs are called."""
        sources = [path for _, path in _named_files(self.data, model.network.inputs)]
        sources += list_data(self.how.calibration).used if self.how.calibration else []
        for source in sources:
            note_source(source)
        check_outputs(*self._outputs)
        for_pixels = image_format(self.data) != ImageFormat() and not self.data.first_conv
        if for_pixels and sources and not any(map(holds_pixels, sources)):
            raise Error(
                "--mean, --std, --bgr and --size are for images and uint8 arrays, and "
                f"{sources[0]} holds neither. Leave them out if its values are ready."
            )

    @cached_property
    def model(self) -> Model:
        how = self.how
        images = image_format(self.data)
        pixels = self.data.first_conv and ImageInput(
            mean=tuple(255 * m for m in images.mean),
            std=tuple(255 * s for s in images.std),
            layout=self.data.first_conv,
        )
        model = load(
            self.path,
            self.chip.chip,
            self.chip.overrides,
            how.precision,
            how.calibration,
            calibration_method=how.method,
            calibration_images=images,
            scales=how.scales,
            layer_precision=pairs(how.layers, "--layer") or None,
            per_channel=False if how.per_tensor else None,
            partition_config=how.partition_config,
            min_subgraph_size=how.min_subgraph_size,
            image_input=pixels,
            weights=how.weights,
            cache=how.cache,
            sparsity=how.sparsity,
            per_token=how.per_token,
            expert_skew=how.expert_skew,
            tensor_parallel=how.tensor_parallel,
            pipeline_parallel=how.pipeline_parallel,
            expert_parallel=how.expert_parallel,
            tilings=tilings(how.tiles) or None,
            narrow_activations=False if how.wide_activations else None,
            grouping=False if how.no_grouping else None,
            without=how.without or None,
        )
        self._check_files(model)
        if how.save_scales:
            model.save_scales(how.save_scales)
        if how.max_error is None:
            return model
        widening = widen(model, self._judged_batches(model), how.max_error)
        tables.show_widening(widening)
        return widening.model

    def origin(self, *, is_random: bool | None = None) -> Origin:
        return Origin(is_random, self.chip.overrides)

    def _judged_batches(self, model: Model) -> Iterator[dict[str, Array]]:
        if self.data.files:
            yield given_feeds(self.data, model.network.inputs)
            return
        if not self.how.calibration:
            raise Error("--max-error needs data to measure on: give --input or --calibration.")
        taken = 0
        with contextlib.closing(self._calibration_batches(model)) as batches:
            for feeds in batches:
                yield feeds
                taken += sum(array.nbytes for array in feeds.values())
                if taken >= _JUDGED_BYTES:
                    return

    def _calibration_batches(self, model: Model) -> Generator[dict[str, Array], None, None]:
        assert self.how.calibration
        return stream_feeds(self.how.calibration, model.network.inputs, image_format(self.data))

    def feeds(self, or_calibration: bool = False) -> dict[str, Array]:
        """The --input files, else the first calibration batch if allowed, else random data."""
        if not self.data.files:
            if or_calibration and self.how.calibration:
                note("No --input was given, so the inputs are the first batch of --calibration.")
                return next(self._calibration_batches(self.model))
            self.model.plan(self.shapes, or_part=True)  # to refuse before any data is made
            return seeded_feeds(self.model.network.inputs, self.shapes)
        feeds = given_feeds(self.data, self.model.network.inputs)
        for name, shape in self.data.given_shapes.items():
            if name not in feeds or feeds[name].shape != shape:
                raise Error(f"--shape {name}={list(shape)} does not agree with --input.")
        return feeds

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        if self.data.files:
            return {name: array.shape for name, array in self.feeds().items()}
        return self.model.shapes(self.data.given_shapes)
