"""Finds the copies that the host need not make.

A tile that is an unchanged copy of other memory can be read from there, and a result that is
only stored can be written where it is going. The verifier has shown that nothing else in the
kernel writes what is loaded or reads what is stored.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from mlu_sim import isa
from mlu_sim.execution.tables.calls import Strided
from mlu_sim.execution.tables.windows import Windows, windows_within
from mlu_sim.isa.operands import Box, Place, Tile, axes_within
from mlu_sim.trace import Region, Site
from mlu_sim.verifier.bounds import lies_inside

_FEWEST_LANES = 8


class Standin(NamedTuple):
    """Where a tile's elements are. `tile` is the one that goes with `place`, in its own order."""

    place: Place
    tile: Tile
    axes: Sequence[int | None]  # for each of the wanted tile's, the one of `tile`, or None
    fill: float | None = None  # what stands outside the view, if a box reaches there
    windows: Windows | None = None  # of all that, which only a reduction reads

    @staticmethod
    def itself(tile: Tile) -> "Standin":
        return Standin(tile, tile, range(len(tile.shape)))

    def arranged(self, axes: Sequence[int | None]) -> "Standin":
        return self._replace(axes=[None if axis is None else self.axes[axis] for axis in axes])

    def seen(self, whole: Strided) -> Strided:
        """From an operand with the axes of `tile`, the wanted one."""
        lined = whole.arranged(self.axes)
        return self.windows.of(lined) if self.windows else lined


@dataclass
class Forwarding:
    sources: dict[tuple[Site, Tile], Standin] = field(default_factory=dict)  # where reads go
    results: dict[Site, Standin] = field(default_factory=dict)  # where results go
    skipped: set[Site] = field(default_factory=set)

    def source(self, site: Site, tile: Tile) -> Standin:
        return self.sources.get((site, tile)) or Standin.itself(tile)


def forward(sites: Sequence[Site], through_padding: bool = False) -> Forwarding:
    """`through_padding` is for readers that supply any fill themselves."""
    found = Forwarding()
    writes = {site: site.scope.hull(out) for site in sites if (out := site.written)}
    for site in sites:
        for tile in site.reads:
            copy = _latest_copy(site, tile, sites, writes)
            source = _source(copy, site, found, sites, writes) if copy else None
            is_usable = source and (through_padding or _can_be_read(source, tile, site))
            if copy and source and is_usable and (seen := _seen_as(tile, site, source, copy)):
                found.sources[site, tile] = seen

    places = {site: [found.source(site, tile).place for tile in site.reads] for site in sites}
    hulls = {
        site: [site.scope.hull(place) for place in places[site] if isinstance(place, Tile)]
        for site in sites
    }

    def is_read(region: Region, but: Site | None = None) -> bool:
        readers = (site for site in sites if site is not but and site not in found.skipped)
        return any(region.overlaps(hull) for site in readers for hull in hulls[site])

    for site in reversed(sites):
        if isinstance(site.work, isa.Load | isa.Move) and not is_read(writes[site]):
            found.skipped.add(site)
    for site, after in itertools.pairwise(sites):
        if (
            isinstance(after.work, isa.Store)
            and not isinstance(site.work, isa.Load | isa.Move)
            and site.scope is after.scope
            and isinstance(site.work.out, Tile)
            and (axes := axes_within(site.work.out, after.work.source)) is not None
            and not is_read(writes[site], but=after)
        ):
            found.results[site] = Standin(after.work.out, after.work.source, axes)
            found.skipped.add(after)
    return found


def _can_be_read(source: Standin, tile: Tile, reader: Site) -> bool:
    """A reduction supplies the fill of its first input, if vectors have an axis without any."""
    if source.fill is None:
        return True
    work, box = reader.work, source.place
    if not isinstance(work, isa.Reduce) or work.inputs[0] != tile:
        return False
    assert isinstance(box, Box)
    axes = zip(box.origin, source.tile.shape, box.view.shape, box.view.strides, strict=True)
    return reader.reads.count(tile) == 1 and any(
        stride == 1
        and reader.scope.greatest(extent) >= _FEWEST_LANES
        and reader.scope.stays_within(start, extent, size)
        for start, extent, size, stride in axes
    )


def _seen_as(tile: Tile, reader: Site, source: Standin, copy: Site) -> Standin | None:
    """`source` stands for what `copy` wrote, of which `tile` is read."""
    written = copy.work.out
    assert isinstance(written, Tile)
    if (axes := axes_within(tile, written)) is not None:
        return source.arranged(axes)
    if isinstance(reader.work, isa.Reduce):
        windows = windows_within(tile, written, reader.scope)
        return windows and source._replace(windows=windows)
    return None


def _source(
    copy: Site, reader: Site, found: Forwarding, sites: Sequence[Site], writes: dict[Site, Region]
) -> Standin | None:
    """Where the reader finds what `copy` copied."""
    if isinstance(copy.work, isa.Load):
        load = copy.work
        fill = None if lies_inside(load.source, load.out, copy.scope) else load.fill
        return Standin.itself(load.out)._replace(place=load.source, fill=fill)
    assert isinstance(copy.work, isa.Move)
    source = found.source(copy, copy.work.source)
    if isinstance(source.place, Tile):
        region = copy.scope.hull(source.place)
        written = [writes[site] for site in _between(copy, reader, sites) if site in writes]
        if any(region.overlaps(other) for other in written):
            return None
    return source


def _latest_copy(
    reader: Site, tile: Tile, sites: Sequence[Site], writes: dict[Site, Region]
) -> Site | None:
    """The copy whose result the reader sees in `tile` at every one of its instances."""
    region = reader.scope.hull(tile)
    writers = [site for site in sites if site in writes and writes[site].overlaps(region)]
    earlier = [site for site in writers if sites.index(site) < sites.index(reader)]
    if not earlier:
        return None
    copy = earlier[-1]
    certain = (
        isinstance(copy.work, isa.Load | isa.Move)
        and reader.scope.within(copy.scope)
        and not set(writers) & set(_between(copy, reader, sites))
    )
    return copy if certain else None


def _between(first: Site, second: Site, sites: Sequence[Site]) -> list[Site]:
    """What can run after `first` and before `second` has finished, loops included."""
    loop = second.scope
    while loop is not first.scope and loop.parent not in (None, first.scope):
        assert loop.parent
        loop = loop.parent
    start, stop = sites.index(first), sites.index(second)
    repeated = [] if loop is first.scope else [s for s in sites[stop:] if s.scope.within(loop)]
    return [*sites[start + 1 : stop + 1], *repeated]
