"""Decides groups and allocation together, and gives the launches that result."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from mlu_bridges.cross_layer.chunks import Chunked
from mlu_bridges.cross_layer.groups import Group, groups_of, singly
from mlu_bridges.cross_layer.residents import Residents
from mlu_bridges.cross_layer.staging import staged
from mlu_bridges.graph import Node
from mlu_bridges.kernel.launch import Alone, Launch
from mlu_bridges.memory.allocation import Life, Scratch
from mlu_bridges.techniques import Techniques
from mlu_bridges.tiling.search import Tiler
from mlu_sim.isa.notation import Name


def in_chunks(
    launches: Sequence[Launch],
    nodes: Mapping[Name, Node],
    declared: set[str],
    tiler: Tiler,
    techniques: Techniques,
) -> tuple[list[Launch], list[Life]]:
    """The lives count the turns of whole kernels, as they were before they were cut."""
    nodes = dict(nodes)
    launches, groups = _grouped(launches, nodes, declared, tiler, techniques)
    scratch = Scratch(launches, nodes, declared)
    lives = scratch.lives()
    parts: list[Launch] = []
    for group in groups:
        if group.cuts:
            chunked = Chunked(group, scratch)
            first = launches[group.turns.start].layer
            parts += [replace(part, group=first) for part in chunked.launches()]
            lives = list(map(chunked.life, lives))
        else:
            parts.append(replace(launches[group.turns.start], why_alone=group.why_alone))
    return parts, lives


def _grouped(
    launches: Sequence[Launch],
    nodes: dict[Name, Node],
    declared: set[str],
    tiler: Tiler,
    techniques: Techniques,
) -> tuple[list[Launch], list[Group]]:
    """The panels that are staged are added to `nodes`."""
    chip = tiler.chip
    scratch = Scratch(launches, nodes, declared)
    residents = Residents(scratch.lives(), chip)
    placed: list[Launch] = []
    groups = []
    found = (
        groups_of(launches, scratch, residents.owners, tiler)
        if techniques.groups
        else singly(launches, Alone.LEFT_OUT)
    )
    for group in found:
        members, cuts = [launches[turn] for turn in group.turns], group.cuts
        if techniques.staging and not cuts and members[0].is_fixed:
            staging = staged(members[0], group.turns.start, residents, nodes, tiler)
            members, cuts = staging or (members, cuts)
        groups.append(Group(range(len(placed), len(placed) + len(members)), cuts, group.why_alone))
        placed += members
    return placed, groups
