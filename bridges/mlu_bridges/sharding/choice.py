"""Chooses how each tensor is split, from the graph alone.

A product whose input can be computed in parts, all the way back to the columns of other products,
splits its sum. That finds the heads of attention and the hidden width of an MLP. Other large
matrices split their columns, which are gathered afterwards.
"""

import heapq
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from mlu_bridges import graph as ops
from mlu_bridges.graph import Graph, Operator
from mlu_bridges.sharding.flow import Flow, constant_bytes, has_weights
from mlu_bridges.sharding.linearity import on_shares
from mlu_bridges.sharding.parallelism import Parallelism
from mlu_bridges.sharding.split import Split, evenly
from mlu_bridges.sharding.sums import depth_of, needs_for_terms
from mlu_bridges.sharding.ties import Needs, following, needs
from mlu_sim import limits
from mlu_sim.chip import Chip
from mlu_sim.dtypes import Array
from mlu_sim.formula import IDENTITY
from mlu_sim.isa.notation import Name
from mlu_sim.timing.costs import launch_cycles
from mlu_sim.timing.interconnect import among

_SMALLEST_BLOCK = 32  # of narrow weights that is left when each card takes a part of every block
# Weights are split for the sake of memory from either size on.
_LARGE_BYTES = 64 << 20
_LARGE_SHARE = 1 / 16


class UnevenHeads(Exception):
    def __init__(self, layer: str, heads: int) -> None:
        self.layer, self.heads = layer, heads


@dataclass
class Choice:
    splits: dict[Name, Split] = field(default_factory=dict)  # of what is computed in parts
    summed: dict[Name, Needs] = field(default_factory=dict)  # the products that split their sums
    reduced: set[Name] = field(default_factory=set)  # the reductions across the cards' parts


class _Region(NamedTuple):
    """What is computed in parts for one reader."""

    splits: dict[Name, Split]
    needs: Needs  # of the reader


def choose(graph: Graph, parallelism: Parallelism, chip: Chip) -> Choice:
    chooser = _Chooser(graph, parallelism, chip)
    chooser.find_regions()
    chooser.spread()
    return chooser.choice


class _Chooser:
    def __init__(self, graph: Graph, parallelism: Parallelism, chip: Chip) -> None:
        self.graph, self.chip, self.nodes = graph, chip, graph.nodes
        self.cards, self.deals_experts = parallelism.tensor, parallelism.deals_experts
        self.flow = Flow(graph)
        self.choice = Choice()
        self.splits = self.choice.splits
        self.all_bytes = sum(constant_bytes(node) for node in self.nodes.values())

    def _is_open(self, op: Operator) -> bool:
        is_decided = op.out in self.splits or op.out in self.choice.summed
        return not (is_decided or op.out in self.flow.in_loops or self._is_dealt(op))

    def _is_dealt(self, op: Operator) -> bool:
        return self.deals_experts and isinstance(op, ops.ExpertMatMul)

    def find_regions(self) -> None:
        """From the end, so that a product takes the columns of those just before it."""
        for op in filter(self._is_open, reversed(self.graph.operators)):
            if isinstance(op, ops.MatMul | ops.ExpertMatMul) and has_weights(op, self.nodes):
                if region := self._before_a_sum(op):
                    self.splits |= region.splits
                    self.choice.summed[op.out] = region.needs
            elif isinstance(op, ops.Gather | ops.Pad) and (region := self._before_a_mix(op)):
                self.splits |= region.splits

    def _before_a_sum(self, op: ops.Product) -> _Region | None:
        if op.epilogue != IDENTITY and not on_shares(op.epilogue, [0]):
            return None
        blocks, *within = depth_of(op, self.nodes)
        return self._fitting(
            op, blocks, math.prod(within), lambda picks: needs_for_terms(op, picks, self.nodes)
        )

    def _before_a_mix(self, op: ops.Gather | ops.Pad) -> _Region | None:
        """It reorders or pads what a product is to sum, so its input has to be gathered first."""
        x = self.nodes[op.x]
        last = x.rank - 1
        if isinstance(op, ops.Gather):
            mixes = op.axis == last and self.nodes[op.out].shape == x.shape
        else:
            mixes = self.nodes[op.out].shape[:-1] == x.shape[:-1]
        if not mixes or x.constant or not self.flow.need_all({op.out}):
            return None
        return self._fitting(op, x.shape[-1], 1, lambda own: {op.x: Split(x.shape, {last: own})})

    def _fitting(
        self, op: Operator, blocks: int, block: int, needs_of: Callable[[Array], Needs | None]
    ) -> _Region | None:
        """With equal parts of an axis of so many blocks, or else with parts that overlap."""
        size, cards = blocks * block, self.cards

        def region(picks: Array) -> _Region | None:
            wanted = needs_of(picks)
            return self._region(op, wanted) if wanted else None

        equal = [evenly(size, cards)] if size % cards == 0 else []
        if block % cards == 0 and block // cards >= _SMALLEST_BLOCK:
            by_card = np.arange(size).reshape(blocks, cards, -1).transpose(1, 0, 2)
            equal.append(by_card.reshape(cards, -1))
        if found := next(filter(None, map(region, equal)), None):
            return found
        for parts in (n for n in range(min(size, limits.CARDS), 1, -1) if size % n == 0):
            if finest := region(evenly(size, parts)):
                self._refuse_heads(finest, parts)
                return region(evenly(size, cards, math.lcm(size // parts, block)))
        return region(evenly(size, cards, block))

    def _refuse_heads(self, finest: _Region, parts: int) -> None:
        """Attention would otherwise run whole on every card, and its cache lie there."""
        for maker in map(self.flow.producers.get, finest.splits):
            if isinstance(maker, ops.Attention):
                raise UnevenHeads(maker.layer, math.prod(self.nodes[maker.out].shape[1:-2]))
            if isinstance(maker, ops.MatMul) and not has_weights(maker, self.nodes):
                raise UnevenHeads(maker.layer, parts)

    def _region(self, reader: Operator, first: Needs) -> _Region | None:
        """Goes back from the reader, to each tensor after all that read it."""
        flow, splits = self.flow, dict[Name, Split]()
        wanted: dict[Name, Split] = {}
        pending: list[tuple[int, Name]] = []

        def want(given: Needs) -> None:
            for name, split in given.items():
                if not self.nodes[name].constant:
                    if split and name not in {queued for _, queued in pending}:
                        heapq.heappush(pending, (-flow.positions.get(name, -1), name))
                    wanted[name] = wanted[name].union(split) if name in wanted else split

        want(first)
        has_columns = False
        while pending:
            _, name = heapq.heappop(pending)
            others = flow.users[name] - splits.keys() - {reader.out}
            upstream = self._upstream(name, wanted[name], others)
            if upstream is not None:
                splits[name] = wanted[name]
                maker = flow.producers.get(name)
                has_columns |= isinstance(maker, ops.Product) and self._splits_w(maker, upstream)
                want(upstream)
            elif name in flow.after_weights:
                return None
        is_sound = all(splits.get(a) == splits.get(b) for a, b in self._in_one_place(splits))
        return _Region(splits, first) if has_columns and is_sound else None

    def _splits_w(self, op: ops.Product, given: Needs) -> bool:
        return has_weights(op, self.nodes) and bool(given[op.w])

    def _upstream(self, name: Name, split: Split, others: set[Name | None]) -> Needs | None:
        """What its maker needs for the split. None if that, or another reader, forbids it."""
        if not split or name in self.splits or self.nodes[name].remote:
            return None
        if others and (self.flow.need_all(others) or not split.is_complete):
            return None
        maker = self.flow.producers.get(name)
        if maker is None:
            return {}
        return None if self._is_dealt(maker) else needs(maker, split, self.nodes)

    def _in_one_place(self, names: dict[Name, Split]) -> Iterator[tuple[Name, Name]]:
        """Pairs of tensors that have to be split alike."""
        users = {user for name in names for user in self.flow.users[name]}
        for op in (self.flow.producers.get(name) for name in {*names, *users} if name):
            if isinstance(op, ops.Collect) or (isinstance(op, ops.Append) and op.out in names):
                yield op.state, op.out

    def spread(self) -> None:
        """Splits columns where that pays, and what only reads parts and needs no more."""
        columns: set[Name] = set()  # and what is made of those alone
        for op in filter(self._is_open, self.graph.operators):
            if split := self._columns(op):
                self.splits[op.out] = split
                columns.add(op.out)
                continue
            for name in (name for name in op.reads if name in self.splits):
                is_alone = name in columns and self.flow.users[name] == {op.out}
                stays_in_parts = is_alone or name not in columns
                if stays_in_parts and _reduces_across(op, self.splits[name]):
                    self.choice.reduced.add(op.out)
                    break
                is_aside = stays_in_parts and not self.flow.need_all({op.out})
                is_wanted = is_aside or (is_alone and self._may_be_fused(op, name))
                if is_wanted and self._follow(op, name):
                    columns |= {op.out} if is_alone else set()
                    break

    def _may_be_fused(self, op: Operator, name: Name) -> bool:
        """A map that leaves no more bytes to gather."""
        x, out = self.nodes[name], self.nodes[op.out]
        others_are_constant = all(self.nodes[own].constant for own in op.reads if own != name)
        shrinks = out.shape == x.shape and out.dtype.itemsize <= x.dtype.itemsize
        return isinstance(op, ops.Map) and others_are_constant and shrinks

    def _follow(self, op: Operator, name: Name) -> bool:
        split = following(op, name, self.splits[name], self.nodes)
        if not split:
            return False
        given = needs(op, split, self.nodes) or {}
        inputs = {
            own: part
            for own, part in given.items()
            if part and self.flow.is_from_the_host(own) and self.flow.users[own] == {op.out}
        }
        if isinstance(op, ops.Append) and (self.splits | inputs).get(op.state) != split:
            return False
        self.splits |= {**inputs, op.out: split}
        return True

    def _columns(self, op: Operator) -> Split | None:
        """The same at any size of the input, so that all plans share one copy of the weights."""
        out = self.nodes[op.out]
        if isinstance(op, ops.Product) and has_weights(op, self.nodes):
            axis = 1 if isinstance(op, ops.Conv) else out.rank - 1
            weights = [self.nodes[name] for name in op.w_parts]
            read = sum(node.size * node.dtype.itemsize for node in weights)
        elif isinstance(op, ops.Gather) and self.nodes[op.x].constant and not op.along:
            axis, weights, read = op.axis + self.nodes[op.indices].rank, [self.nodes[op.x]], 0
        else:
            return None
        held = sum(map(constant_bytes, weights))
        is_large = held >= min(_LARGE_BYTES, _LARGE_SHARE * self.all_bytes)
        if axis >= out.rank or out.shape[axis] < self.cards or not (is_large or self._pays(read)):
            return None
        split = Split(out.shape, {axis: evenly(out.shape[axis], self.cards)})
        return split if needs(op, split, self.nodes) else None

    def _pays(self, read_bytes: int) -> bool:
        chip = self.chip
        saved = read_bytes * (1 - 1 / self.cards) / chip.dram.streamed_per_cycle
        return saved > among(self.cards, 1, 0, chip).cycles(chip) + 2 * launch_cycles(chip)


def _reduces_across(op: Operator, split: Split) -> bool:
    return isinstance(op, ops.Reduce) and op.kind != "mul" and split.picks.keys() <= set(op.axes)
