"""Tensor parallelism: the graph of one card, which every card runs on its own parts."""

import contextlib
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mlu_bridges import graph as ops
from mlu_bridges.builder import Builder
from mlu_bridges.graph import Graph, Node, Operator, extract, live
from mlu_bridges.graph.varying import Dealt
from mlu_bridges.sharding import moves
from mlu_bridges.sharding.choice import Choice, UnevenHeads, choose
from mlu_bridges.sharding.experts import OwnTiles, own_tiles
from mlu_bridges.sharding.linearity import IS_FIRST_CARD, on_shares
from mlu_bridges.sharding.parallelism import Parallelism
from mlu_bridges.sharding.shares import Share, of_addends, of_owned_rows
from mlu_bridges.sharding.split import Split
from mlu_bridges.sharding.ties import needs
from mlu_sim.chip import Chip
from mlu_sim.errors import Error
from mlu_sim.formula import IDENTITY
from mlu_sim.isa.notation import Name


class Sharded(NamedTuple):
    graph: Graph
    splits: Mapping[str, Split]  # of the inputs and outputs that are dealt, by their labels


def shard(graph: Graph, parallelism: Parallelism, chip: Chip) -> Sharded:
    try:
        choice = choose(graph, parallelism, chip)
    except UnevenHeads as uneven:
        sizes = (count for count in range(2, uneven.heads + 1) if uneven.heads % count == 0)
        possible = [n for n in sizes if can_shard(graph, replace(parallelism, tensor=n), chip)]
        choices = ", ".join(map(str, [1, *possible]))
        ties = (
            ""
            if uneven.heads % parallelism.tensor
            else ", with the keys or scales that they share,"
        )
        raise Error(
            f"The {uneven.heads} heads of {uneven.layer!r}{ties} cannot be dealt evenly to "
            f"{parallelism.tensor} cards. tensor_parallel can be {choices}."
        ) from None
    return _Sharder(graph, choice, parallelism, chip).run()


def can_shard(graph: Graph, parallelism: Parallelism, chip: Chip) -> bool:
    with contextlib.suppress(UnevenHeads):
        choose(graph, parallelism, chip)
        return True
    return False


class _Pending(NamedTuple):
    share: Share
    maker: Operator
    least_bytes: int  # to add up, here or at the operands
    is_best: bool  # whether that is here


class _Sharder:
    def __init__(self, graph: Graph, choice: Choice, parallelism: Parallelism, chip: Chip) -> None:
        self.whole, self.nodes, self.users = graph, graph.nodes, graph.users()
        self.splits, self.summed, self.reduced = choice.splits, choice.summed, choice.reduced
        self.parallelism = parallelism
        self.graph = Builder(chip)
        self._forms: defaultdict[Name, dict[Split, Node]] = defaultdict(dict)
        self._pending: dict[Name, _Pending] = {}
        self._makers = {op.out: op for op in graph.operators}
        self._tiles: dict[Name, OwnTiles] = {}  # by table

    def run(self) -> Sharded:
        whole, graph = self.whole, self.graph
        for name in whole.inputs.values():
            node, split = self.nodes[name], self._split(name)
            own = graph.tensor(node.dtype, split.local_shape)
            own = graph.nodes[own.name] = replace(own, block=node.block, remote=node.remote)
            self._forms[name][split] = own
        for op in whole.operators:
            self._add(op)
        ports = {**whole.inputs, **whole.outputs}
        names = {label: self._fetch(name, self._split(name)).name for label, name in ports.items()}
        splits = {label: self.splits[name] for label, name in ports.items() if name in self.splits}
        for label in splits:
            graph.nodes[names[label]] = replace(graph.nodes[names[label]], dealt=True)
        inputs, outputs = ({n: names[n] for n in side} for side in (whole.inputs, whole.outputs))
        operators = live(list(graph.operators.values()), outputs.values())
        own_graph = replace(
            extract(graph.nodes, operators, inputs, outputs),
            blocks=whole.blocks,
            parameters=whole.parameters,
            cards=self.parallelism.tensor,
        )
        by_turn = {n: split for own, split in splits.items() for n in whole.labels_by_turn(own)}
        return Sharded(own_graph, by_turn)

    def _split(self, name: Name) -> Split:
        """That in which it is computed."""
        return self.splits.get(name) or Split(self.nodes[name].shape)

    def _on_behalf_of(self, op: Operator, kind: str | None = None) -> Builder:
        self.graph.layer, self.graph.layer_type = op.layer, kind or next(iter(op.ops), "")
        return self.graph

    def _add(self, op: Operator) -> None:
        split = self._split(op.out)
        if op.out in self.summed:
            assert isinstance(op, ops.Product)
            self._keep(op, Share(self._over_own_terms(op)))
        elif self.parallelism.deals_experts and isinstance(op, ops.ExpertMatMul):
            self._keep(op, self._of_own_experts(op))
        elif isinstance(op, ops.Reduce) and op.out in self.reduced:
            self._reduce_parts(op)
        elif split or not self._carry_on(op):
            wanted = needs(op, split, self.nodes)
            assert wanted is not None
            operands = {name: self._fetch(name, part) for name, part in wanted.items()}
            self._forms[op.out][split] = self._emit(_from_the_start(op, split), operands)

    def _emit(self, op: Operator, operands: Mapping[Name, Node]) -> Node:
        """It has the whole of other operands, or their own parts if it only waits for them."""
        graph, only_waits = self.graph, isinstance(op, ops.Enter | ops.Turn)
        names = {name: node.name for name, node in operands.items()}
        if IS_FIRST_CARD in op.reads:
            is_first = np.arange(self.parallelism.tensor) == 0
            names[IS_FIRST_CARD] = graph.const(Dealt.along_first_axis(is_first)).name
        for name in (name for name in op.reads if name not in names):
            split = self._split(name) if only_waits else Split(self.nodes[name].shape)
            names[name] = self._fetch(name, split).name
        shape = self._split(op.out).local_shape
        out = graph.tensor(self.nodes[op.out].dtype, shape, may_be_fused=True)
        graph.operators[out.name] = op.renamed((names | {op.out: out.name}).__getitem__)
        self._on_behalf_of(op)
        return out

    def _fetch(self, name: Name, split: Split) -> Node:
        node, forms = self.nodes[name], self._forms[name]
        if node.constant:
            self.graph.block = node.block
            constant = split.of_constant(node.constant) if split else node.constant
            return self.graph.const(constant, node.layout if node.kind == "filter" else None)
        if split not in forms:
            held = self._split(name)
            if not split:
                forms[split] = self._made_whole(name)
            else:
                source = held if held.union(split) == held else Split(node.shape)
                part = self._fetch(name, source)
                if maker := self._makers.get(name):
                    self._on_behalf_of(maker)
                forms[split] = moves.picked(self.graph, part, source, split)
        return forms[split]

    def _made_whole(self, name: Name) -> Node:
        if pending := self._pending.get(name):
            if not pending.is_best:
                return self._emit(pending.maker, {})
            addend = pending.share.addend(self._on_behalf_of(pending.maker))
            graph = self._on_behalf_of(pending.maker, "AllReduce")
            return graph.add(ops.AllReduce, addend.dtype, addend.shape, addend)
        split = self.splits[name]
        maker = self._makers.get(name) or next(
            op for op in self.whole.operators if name in op.reads
        )
        return moves.gathered(
            self._on_behalf_of(maker, "AllGather"), self._forms[name][split], split
        )

    def _keep(self, op: Operator, share: Share) -> None:
        self._pending[op.out] = _Pending(share, op, share.bytes, is_best=True)

    def _carry_on(self, op: Operator) -> bool:
        """Whether it can be applied to the shares of its operands."""
        given = {name: self._pending[name] for name in op.reads if name in self._pending}
        if not given:
            return False
        shares = {name: pending.share for name, pending in given.items()}
        arguments = self._on_behalf_of(op), op, shares, self.nodes, self._emit
        share = of_owned_rows(*arguments)
        if share is None and all(self.users[name] == {op.out} for name in given):
            share = of_addends(*arguments)
        if share:
            earlier = sum(pending.least_bytes for pending in given.values())
            is_best = share.bytes < earlier
            self._pending[op.out] = _Pending(share, op, min(share.bytes, earlier), is_best)
        return share is not None

    def _over_own_terms(self, op: ops.Product) -> Node:
        wanted = self.summed[op.out]
        operands = {name: self._fetch(name, split) for name, split in wanted.items()}
        zero = operands[op.x_zero] if isinstance(op.x_zero, Name) else op.x_zero
        operands[op.x] = moves.once(self._on_behalf_of(op), operands[op.x], wanted[op.x], zero)
        if op.useful_terms or not wanted[op.x].firsts.all():
            terms = op.useful_terms or self.nodes[op.x].shape[-1]
            op = replace(op, useful_terms=max(terms // self.parallelism.tensor, 1))
        linear = on_shares(op.epilogue, [0]) if op.epilogue != IDENTITY else None
        if linear and linear.asks_for_first:
            op = replace(op, epilogue=linear.formula, extras=(*op.extras, IS_FIRST_CARD))
        return self._emit(op, operands)

    def _of_own_experts(self, op: ops.ExpertMatMul) -> Share:
        nodes = self.nodes
        experts, rows = nodes[op.w].shape[0], nodes[op.x].shape[0]
        if op.table not in self._tiles:
            table = self._fetch(op.table, Split(nodes[op.table].shape))
            sizes = experts, rows, self.parallelism.tensor
            self._tiles[op.table] = own_tiles(self._on_behalf_of(op), op, table, *sizes)
        tiles = self._tiles[op.table]
        operands = {op.table: tiles.table}
        for name in op.reads:
            pending = self._pending.get(name)
            if pending and pending.share.owned is tiles.rows:
                operands[name] = pending.share.node
            elif name in op.w_parts or (name in op.extras and nodes[name].rank > 2):
                operands[name] = self._fetch(name, Split(nodes[name].shape, {0: tiles.picks}))
        return Share(self._emit(replace(op, assumed=tiles.assumed), operands), tiles.rows)

    def _reduce_parts(self, op: ops.Reduce) -> None:
        (x,) = op.inputs
        split, graph = self.splits[x], self._on_behalf_of(op)
        part = self._forms[x][split]
        own = self._emit(op, {x: moves.once(graph, part, split) if op.kind == "add" else part})
        total = self._on_behalf_of(op, "AllReduce").add(
            ops.AllReduce, own.dtype, own.shape, own, op.kind
        )
        self._forms[op.out][Split(own.shape)] = total


def _from_the_start(op: Operator, split: Split) -> Operator:
    """A slice gets only what it takes, along the axes that are split."""
    if not isinstance(op, ops.Slice):
        return op
    starts = tuple(0 if axis in split.picks else at for axis, at in enumerate(op.starts))
    steps = tuple(1 if axis in split.picks else step for axis, step in enumerate(op.steps))
    return replace(op, starts=starts, steps=steps)
