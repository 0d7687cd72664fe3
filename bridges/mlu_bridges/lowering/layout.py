"""Where a kernel's buffers lie in NRAM, WRAM and SRAM."""

from collections.abc import Collection, Mapping, Sequence
from typing import TypeAlias

from mlu_bridges.kernel import ir
from mlu_sim.chip import Chip
from mlu_sim.isa.index import round_up
from mlu_sim.isa.notation import Name
from mlu_sim.isa.operands import LOCAL_MEMORIES, NRAM, SRAM, WRAM
from mlu_sim.trace import Region

# Each region holds all the banks of a buffer.
Layout: TypeAlias = Mapping[Name, Region]


def alignment(chip: Chip) -> int:
    return 64 if min(chip.nram_bytes, chip.wram_bytes, chip.sram_bytes) >= 1 << 14 else 8


def capacity(chip: Chip) -> dict[str, int]:
    """The bytes for buffers in each memory. Most of the SRAM is for activations instead."""
    sizes = {NRAM: chip.nram_bytes, WRAM: chip.wram_bytes, SRAM: chip.sram_bytes // 4}
    granule = alignment(chip)
    return {memory: size - size % granule for memory, size in sizes.items()}


def size_of(buffer: ir.Buffer, kernel: ir.Kernel, chip: Chip) -> int:
    return int(buffer.banks * round_up(buffer.tile_bytes(kernel.tile), alignment(chip)))


def held_buffer(kernel: ir.Kernel) -> ir.Buffer | None:
    held = {tensor.name for tensor in kernel.tensors if tensor.held}
    copies = (stage for stage in kernel.stages if isinstance(stage, ir.Copy))
    names = {copy.out for copy in copies if copy.source in held}
    return next((buffer for buffer in kernel.buffers if buffer.name in names), None)


def lay_out(
    kernel: ir.Kernel,
    before: Layout,
    others: Sequence[Layout],
    chip: Chip,
    wram_end: int | None,
    held: Layout,
) -> Layout:
    """Constants go where the kernel `before` has nothing, if there is room, and the rest low.

    If they can, they keep clear of the `others` too.
    The WRAM from `wram_end` on is kept for held tiles, and `held` places this kernel's own.
    """
    constants = _constant_buffers(kernel)
    sizes = {own.name: size_of(own, kernel, chip) for own in kernel.buffers}
    ends = capacity(chip) | ({} if wram_end is None else {WRAM: wram_end})
    regions = dict(held)

    def stack(names: Sequence[Name], memory: str, start: int) -> int:
        for name in names:
            regions[name] = Region(memory, start, start + sizes[name])
            start += sizes[name]
        return start

    for memory in LOCAL_MEMORIES:
        own = (buffer.name for buffer in kernel.buffers if buffer.memory == memory)
        names = [name for name in own if name not in held]
        low = stack([name for name in names if name not in constants], memory, 0)
        fixed = [name for name in names if name in constants]
        size = sum(sizes[name] for name in fixed)
        room = Region(memory, low, ends[memory])
        starts = (_clear_start(room, size, own) for own in ([before, *others], [before]))
        stack(fixed, memory, next((start for start in starts if start is not None), room.start))
    return regions


def early_buffers(kernel: ir.Kernel, layout: Layout, before: Sequence[Layout]) -> set[Name]:
    """Those that can be filled while any of the kernels `before` still runs."""
    if kernel.listed:  # its table says what to load
        return set()
    taken = [region for other in before for region in other.values()]
    return {n for n in _constant_buffers(kernel) if not any(map(layout[n].overlaps, taken))}


def _constant_buffers(kernel: ir.Kernel) -> Collection[Name]:
    found = {tensor.name for tensor in kernel.tensors if tensor.constant and not tensor.held}
    for stage in kernel.stages:
        if isinstance(stage, ir.Copy) and stage.source in found:
            found.add(stage.out)
    return [own.name for own in kernel.buffers if own.name in found]


def _clear_start(room: Region, size: int, layouts: Sequence[Layout]) -> int | None:
    """Where in the room `size` bytes meet nothing of the layouts."""
    taken = [region for layout in layouts for region in layout.values()]
    below_others = (other.start - size for other in taken if other.memory == room.memory)
    for start in (room.end - size, room.start, *below_others):
        block = Region(room.memory, start, start + size)
        if room.start <= start and block.end <= room.end and not any(map(block.overlaps, taken)):
            return start
    return None
