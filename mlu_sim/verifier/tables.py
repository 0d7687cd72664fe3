"""A kernel's table lies in memory, and is read before any of the kernel's work."""

from mlu_sim.dtypes import INT32, value_range
from mlu_sim.isa.program import Program, Table
from mlu_sim.trace import Region, Site
from mlu_sim.verifier.races import Access, Footprint
from mlu_sim.verifier.signatures import expect


def with_table(footprint: Footprint, table: Table, first: Site, program: Program) -> Footprint:
    """With the reading of the table, which counts as part of the first instruction."""
    low, high = value_range(INT32)
    expect(low <= min(table.assumed) <= max(table.assumed) <= high, "A table holds int32.")
    region = Region(table.memory, *table.view.span)
    is_inside = region.start >= 0 and region.end <= program.memory_sizes.get(table.memory, 0)
    expect(is_inside, "A table lies inside a tensor or a scratch memory, and not in a stack.")
    expect(table.offset % INT32.itemsize == 0, "A table starts at a whole element.")
    is_fenced = all(access.fenced for access in footprint)
    expect(is_fenced, "All the work of a kernel with a table follows a barrier.")
    overwrites = any(access.writes and access.region.overlaps(region) for access in footprint)
    expect(not overwrites, "A kernel does not store into its own table.")
    return [*footprint, Access(first, region, writes=False, fenced=True, view=table.view)]
