"""The description of a chip, read from a preset or a TOML file."""

import contextlib
import os
import tomllib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, TypeAlias

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    create_model,
    model_validator,
)

from mlu_sim import limits
from mlu_sim.chip.dram_kinds import KINDS, KindName
from mlu_sim.errors import Error, suggestion
from mlu_sim.files import read_text, reading
from mlu_sim.formats import Format, Use, formats_for

PRESETS = {path.stem: path for path in sorted(Path(__file__).with_name("presets").glob("*.toml"))}
DEFAULT_CHIP = "mlu370"
LANE_BYTES = 4  # of the vector unit
_PER_CYCLE, _PER_SECOND = "dram.bytes_per_cycle", "dram.bytes_per_second"
_PCIE = 13.7e9  # bytes a second


def _no_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("it takes a number")
    return value


_NUMBER = BeforeValidator(_no_boolean)
Count = Annotated[int, _NUMBER, Field(ge=1, le=limits.CORES)]
Bytes = Annotated[int, _NUMBER, Field(ge=256, le=1 << 32)]
Bandwidth = Annotated[float, _NUMBER, Field(ge=0.01, le=1e12)]
Cycles = Annotated[int, _NUMBER, Field(ge=0, le=1_000_000)]
Share = Annotated[float, _NUMBER, Field(ge=0, le=64)]
Efficiency = Annotated[float, _NUMBER, Field(ge=0.01, le=1)]
Seconds = Annotated[float, _NUMBER, Field(ge=0, le=1)]
BytesPerSecond = Annotated[float, _NUMBER, Field(ge=1, le=1e15)]
Amount = Annotated[float, _NUMBER, Field(ge=0, le=1e6)]


class _Table(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


def _table_by_format(name: str, kind: Any, default: Callable[[Format], float]) -> Any:
    fields: dict[str, Any] = {own.name: (kind, default(own)) for own in formats_for(Use.PRECISION)}
    return create_model(name, __base__=_Table, __module__=__name__, **fields)


def _usable_rate(rate: float) -> float:
    if 0 < rate < 1e-4:
        raise ValueError("a rate is 0 or at least 0.0001")
    return rate


def _usable_speedup(speedup: float) -> float:
    if speedup and not 1 <= speedup <= 2:
        raise ValueError("it is from 1 to 2, or 0 for a unit without a sparse mode")
    return speedup


# A share of rows x cols MACs per cycle. 0 means that the array lacks the format.
_Rate = Annotated[Share, AfterValidator(_usable_rate)]
if TYPE_CHECKING:
    Rates: TypeAlias = _Table
    MacEnergy: TypeAlias = _Table
else:
    Rates = _table_by_format("Rates", _Rate, lambda own: 0)
    MacEnergy = _table_by_format("MacEnergy", Amount, lambda own: own.mac_picojoules)


class Matrix(_Table):
    rows: Count
    cols: Count
    dataflow: Literal["ws", "os"] = "ws"
    overlap: bool = True
    packs_groups: bool = True
    epilogue_steps: Cycles = 16
    widened_per_cycle: Bandwidth = 64
    sparse_speedup: Annotated[Share, AfterValidator(_usable_speedup)] = 0
    rate: Rates

    @property
    def states_widening(self) -> bool:
        return "widened_per_cycle" in self.model_fields_set


class Vector(_Table):
    bytes_per_cycle: Bandwidth = 128


class Dram(_Table):
    bytes_per_cycle: Bandwidth
    # If this is not 0, the one above follows from it, and so another clock leaves DRAM as it is.
    bytes_per_second: Annotated[float, _NUMBER, Field(ge=0, le=1e15)] = 0
    efficiency: Efficiency = 1.0
    granule_bytes: Count = 64
    capacity_bytes: Annotated[int, _NUMBER, Field(ge=0, le=1 << 50)] = 0  # 0 if it is not stated
    latency: Cycles = 300
    kind: KindName = "ideal"

    @property
    def streamed_per_cycle(self) -> float:
        """The bytes of a long run."""
        kind = KINDS[self.kind]
        return self.bytes_per_cycle * self.efficiency * (kind.streaming if kind else 1)


class Sram(_Table):
    bytes_per_cycle: Bandwidth = 256
    latency: Cycles = 40


class Port(_Table):
    bytes_per_cycle: Bandwidth = 128
    runs_per_cycle: Bandwidth = 8


class Link(_Table):
    """To the host. Each tensor that crosses it takes a fixed time, besides that of its bytes."""

    bytes_per_second: BytesPerSecond = _PCIE
    send_seconds: Seconds = 19e-6
    receive_seconds: Seconds = 14e-6


class Interconnect(_Table):
    """Between cards. Each sends so many bytes through a switch, and receives as many meanwhile."""

    bytes_per_second: BytesPerSecond = _PCIE
    latency_seconds: Seconds = 5e-6
    cards_per_server: Annotated[int, _NUMBER, Field(ge=0, le=limits.CARDS)] = 0  # 0: all in one
    network_bytes_per_second: BytesPerSecond = 25e9  # to the cards of other servers
    network_latency_seconds: Seconds = 10e-6


class Energy(_Table):
    """In picojoules."""

    mac: MacEnergy = MacEnergy()
    vector_step: Amount = 1.0
    dram_byte: Amount = 40.0
    sram_byte: Amount = 4.0
    local_byte: Amount = 1.0
    interconnect_byte: Amount = 80.0


class Area(_Table):
    """In square millimetres."""

    mac: Amount = 0.0006
    vector_lane: Amount = 0.005
    mebibyte: Amount = 0.9
    gigabyte_per_second: Amount = 0.08


class Power(_Table):
    # What the card draws whether it works or not.
    watts_per_mm2: Amount = 0
    board_watts: Amount = 0
    limit_watts: Amount = 0  # to which it keeps by slowing its clock; 0 if it has none


class Compiler(_Table):
    """No hardware: the habits of a vendor's compiler, which ours can take on."""

    whole_items: bool = False


class Engine(_Table):
    """No hardware: what a serving engine costs."""

    efficiency: Efficiency = 1.0  # of the cards' time: the rest is gaps and its kernels
    step_seconds: Seconds = 0  # before each step, while the cards wait
    request_seconds: Seconds = 0  # for each request of a step, while the cards work


class Chip(_Table):
    """docs/chips.md explains each key."""

    name: str
    stands_for: str = "This hardware under lite-mlu's compiler. No real card was measured."
    clusters: Count
    cores_per_cluster: Count
    clock_hz: Annotated[float, _NUMBER, Field(ge=1e3, le=1e12)]
    nram_bytes: Bytes
    wram_bytes: Bytes
    sram_bytes: Bytes
    issue_cycles: Cycles = 8
    barrier_cycles: Cycles = 50
    launch_cycles: Cycles = 0
    matrix: Matrix
    vector: Vector = Vector()
    dram: Dram
    sram: Sram = Sram()
    port: Port = Port()
    link: Link = Link()
    interconnect: Interconnect = Interconnect()
    energy: Energy = Energy()
    area: Area = Area()
    power: Power = Power()
    compiler: Compiler = Compiler()
    engine: Engine = Engine()

    @model_validator(mode="after")
    def _within_limits(self) -> Self:
        if self.cores > limits.CORES:
            raise ValueError(f"clusters x cores_per_cluster is over the limit of {limits.CORES}")
        if 0 < self.power.limit_watts <= self.static_watts:
            raise ValueError(
                f"power.limit_watts is not above the {self.static_watts:.3g} W at rest"
            )
        return self

    @property
    def cores(self) -> int:
        return self.clusters * self.cores_per_cluster

    def rate(self, number_format: Format | None) -> float:
        """0 for one that it lacks."""
        return float(getattr(self.matrix.rate, number_format.name, 0)) if number_format else 0

    @property
    def peak_macs_per_cycle(self) -> dict[str, float]:
        cells = self.cores * self.matrix.rows * self.matrix.cols
        return {name: cells * rate for name, rate in self.matrix.rate if rate}

    @property
    def on_chip_bytes(self) -> int:
        return (self.nram_bytes + self.wram_bytes) * self.cores + self.sram_bytes * self.clusters

    @property
    def dram_bytes_per_second(self) -> float:
        return self.dram.bytes_per_cycle * self.clock_hz

    @property
    def area_mm2(self) -> float:
        area = self.area
        return (
            max(self.peak_macs_per_cycle.values(), default=0) * area.mac
            + self.cores * self.vector.bytes_per_cycle / LANE_BYTES * area.vector_lane
            + self.on_chip_bytes / (1 << 20) * area.mebibyte
            + self.dram_bytes_per_second / 1e9 * area.gigabyte_per_second
        )

    @property
    def static_watts(self) -> float:
        return self.area_mm2 * self.power.watts_per_mm2 + self.power.board_watts

    @property
    def energy_caveat(self) -> str | None:
        lack = "The energy leaves out the power at rest, which the chip does not state."
        return None if self.static_watts else lack

    def cycles_at_peak(self, macs: Mapping[str, int]) -> float:
        """For so many MACs in each format."""
        peaks = self.peak_macs_per_cycle
        return sum(count / peaks[name] for name, count in macs.items())

    def settings(self) -> dict[str, Any]:
        """Every value by its dotted key."""
        return _flatten(self.model_dump())

    def stated_settings(self) -> dict[str, Any]:
        """Those that make this chip again. A guessed rate of widening stays a guess."""
        settings = self.settings()
        if not self.matrix.states_widening:
            del settings["matrix.widened_per_cycle"]
        del settings[_PER_CYCLE if self.dram.bytes_per_second else _PER_SECOND]
        return settings


def _keys(table: type[BaseModel], prefix: str = "") -> list[str]:
    keys = []
    for name, field in table.model_fields.items():
        kind = field.annotation
        if isinstance(kind, type) and issubclass(kind, BaseModel):
            keys += _keys(kind, f"{prefix}{name}.")
        else:
            keys.append(prefix + name)
    return keys


KEYS = _keys(Chip)
# Those without a default, or whose default says that the chip lacks something.
BASIC_KEYS = [
    *("clusters", "cores_per_cluster", "clock_hz", "nram_bytes", "wram_bytes", "sram_bytes"),
    *("matrix.rows", "matrix.cols", "dram.bytes_per_cycle"),
    *_keys(Rates, "matrix.rate."),
]


def load_chip(
    chip: str | os.PathLike[str] | Chip = DEFAULT_CHIP,
    overrides: Mapping[str, object] | None = None,
) -> Chip:
    """A preset or a chip file, with some of its keys changed."""
    if not isinstance(overrides, Mapping | None):
        raise Error(f"overrides is a dict of keys and values, not {overrides!r}.")
    if isinstance(chip, Chip):
        settings = chip.stated_settings()
        source = chip.name
    else:
        source = os.fspath(chip)
        path = PRESETS.get(source, Path(source))
        if not path.suffix and not path.is_file():
            raise Error(f"There is no chip called {source!r}. {suggestion(source, PRESETS)}")
        with reading(path, "a TOML file", tomllib.TOMLDecodeError, RecursionError):
            settings = {"name": path.stem} | _flatten(tomllib.loads(read_text(path)))
    return chip_from_settings(overridden(settings, _flatten(overrides or {})), source)


def overridden(settings: Mapping[str, object], changes: Mapping[str, object]) -> dict[str, object]:
    """Either way to give DRAM's bandwidth replaces the other."""
    replaced = (
        {_PER_CYCLE, _PER_SECOND} if _PER_CYCLE in changes or changes.get(_PER_SECOND) else ()
    )
    return {key: value for key, value in settings.items() if key not in replaced} | dict(changes)


def chip_from_settings(settings: Mapping[str, object], source: str) -> Chip:
    tables: dict[str, Any] = {}
    for key, value in _with_bytes_per_cycle(settings, source).items():
        if key not in KEYS:
            raise Error(f"Chip {source}: there is no key {key!r}. {suggestion(key, KEYS)}")
        *parents, leaf = key.split(".")
        table = tables
        for parent in parents:
            table = table.setdefault(parent, {})
        table[leaf] = value
    try:
        return Chip.model_validate(tables)
    except ValidationError as invalid:
        raise Error(f"Chip {source}: {describe_invalid(invalid)}") from None


def _with_bytes_per_cycle(settings: Mapping[str, object], source: str) -> Mapping[str, object]:
    if not settings.get(_PER_SECOND):
        return settings
    if _PER_CYCLE in settings:
        raise Error(f"Chip {source}: give {_PER_CYCLE} or {_PER_SECOND}, not both.")
    per_cycle = 1.0  # where one of the two is no number, which is refused by its own key
    with contextlib.suppress(ValueError, TypeError, ZeroDivisionError):
        per_cycle = float(str(settings[_PER_SECOND])) / float(str(settings.get("clock_hz")))
    return {**settings, _PER_CYCLE: per_cycle}


def describe_invalid(invalid: ValidationError) -> str:
    """Pydantic's findings as one sentence that names each key."""
    faults = []
    for fault in invalid.errors()[:5]:
        key = ".".join(map(str, fault["loc"]))
        given = fault["input"]
        shown = f" = {given!r}" if isinstance(given, int | float | str) and key else ""
        message = fault["msg"].removeprefix("Value error, ")
        faults.append(f"{key}{shown}: {message}" if key else message)
    return "; ".join(faults) + "."


def _flatten(tables: Mapping[str, object], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in tables.items():
        if isinstance(value, Mapping):
            flat |= _flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat
