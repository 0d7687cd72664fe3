"""Gives each tensor a view. Aliases and the parts of a concat share memory where they can."""

from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import dataclass, field, replace

from mlu_bridges import graph as ops
from mlu_bridges.graph import Graph, Layout, Node, Operator, row_major
from mlu_bridges.graph.reshaping import layouts_for_reshape, reshaped_strides
from mlu_bridges.memory.carrying import written_into_carries
from mlu_bridges.memory.views import canonical
from mlu_sim import limits
from mlu_sim.dtypes import DType, Shape
from mlu_sim.formula import IDENTITY
from mlu_sim.isa.index import Index, Variable
from mlu_sim.isa.notation import Name
from mlu_sim.isa.operands import View, dense_strides


@dataclass
class Placement:
    """A view's memory is the name of the node that owns it, until memory is allocated."""

    graph: Graph
    nodes: dict[Name, Node]
    views: dict[Name, View] = field(default_factory=dict)
    work: list[Operator] = field(default_factory=list)  # what has to run, copies included
    blocks: dict[Name, int] = field(default_factory=dict)  # of the work that is in one
    outputs: dict[str, Name] = field(default_factory=dict)  # the owner of each output
    kept: dict[Name, ops.Append] = field(default_factory=dict)  # the outputs that are states

    def scratch(self, dtype: DType, shape: Shape) -> View:
        """Of a new node, for what one kernel of an operator passes to the next."""
        name = Name(f"partials{len(self.nodes)}")
        self.nodes[name] = Node("tensor", name, dtype, shape, row_major(len(shape)))
        return _dense(self.nodes[name])


def place(graph: Graph) -> Placement:
    return _Placer(graph).run()


def _dense(node: Node) -> View:
    return View(node.name, 0, node.dtype, node.shape, dense_strides(node.shape, node.layout))


def _sliced(view: View, starts: Sequence[Index], steps: Shape, shape: Shape) -> View:
    skipped = sum(start * stride for start, stride in zip(starts, view.strides, strict=True))
    strides = tuple(step * stride for step, stride in zip(steps, view.strides, strict=True))
    offset = view.offset + skipped * view.dtype.itemsize
    return replace(view, offset=offset, shape=shape, strides=strides)


def block_variable(block: int) -> str:
    return f"block{block}"


def turn_variable(state: Name) -> str:
    return f"turn_{state}"


def _in_this_turn(view: View, state: Name) -> View:
    skipped = Variable(turn_variable(state)) * (view.strides[0] * view.dtype.itemsize)
    return replace(view, offset=view.offset + skipped, shape=(1, *view.shape[1:]))


def _reshaped(view: View, shape: Shape) -> View | None:
    strides = reshaped_strides(view.shape, view.strides, shape)
    return None if strides is None else replace(view, shape=shape, strides=strides)


class _Placer:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.result = Placement(graph, dict(graph.nodes))
        self.views = self.result.views
        self.producers = {operator.out: operator for operator in graph.operators}
        self.block: int | None = None  # whose work is being added

    def run(self) -> Placement:
        for name, node in self.graph.nodes.items():
            if name not in self.producers:
                self.views[name] = _dense(node)
        for append in (op for op in self.graph.operators if isinstance(op, ops.Append)):
            self.result.kept[append.out] = append
            self.views[append.state] = self.views[append.out] = _dense(self.graph.nodes[append.out])
        for name, carry in written_into_carries(self.graph):
            self.views.setdefault(name, _dense(self.graph.nodes[carry]))
        self._place_parts()
        outputs = set(self.graph.outputs.values())
        for operator in self.graph.operators:
            self._place(operator)
            if self.block is not None and operator.out in outputs:
                self._place_outputs({operator.out})  # at once, or it would take gsram to the end
        self.block = None
        self._place_outputs(outputs)
        self.result.outputs = {label: self.result.outputs[label] for label in self.graph.outputs}
        for operator in self.result.work:
            out = self.result.nodes[operator.out]
            limits.check_tensor(f"The result of {operator.layer!r}", out.shape, out.dtype.itemsize)
        return self.result

    def _place(self, operator: Operator) -> None:
        out = self.graph.nodes[operator.out]
        self.block = None if isinstance(operator, ops.Carry) else self.graph.in_blocks.get(out.name)
        if isinstance(operator, ops.Leave):
            if out.name not in self.views:
                self._end_turn(operator)
        elif isinstance(operator, ops.Alias):
            self.views[out.name] = self._alias(operator, out)
        else:
            self.views.setdefault(out.name, _dense(out))
            for name, slot in self._copies_for(operator):
                if canonical(self.views[name]) != canonical(slot):
                    self._copy(name, operator, slot=slot)
            if not isinstance(operator, ops.Concat | ops.Append | ops.Carry):
                self._add_work(operator)

    def _add_work(self, operator: Operator) -> None:
        self.result.work.append(operator)
        if self.block is not None:
            self.result.blocks[operator.out] = self.block

    def _place_outputs(self, among: Container[Name]) -> None:
        """Those that each turn of the present block gives, or those of no block."""
        for label, name in self.graph.outputs.items():
            is_due = name in among and self.graph.in_blocks.get(name) == self.block
            if is_due and label not in self.result.outputs:
                is_kept = name in self.result.kept
                self.result.outputs[label] = name if is_kept else self._as_output(name)

    def _end_turn(self, first: ops.Leave) -> None:
        """Store the turn's outputs, set aside what is needed later, and pass on what is carried."""
        self.block = first.block
        self._place_outputs(self.graph.nodes)
        stacked = {name for name, node in self.graph.nodes.items() if node.block == self.block}
        passing = {*stacked, *self.result.outputs.values(), *first.carries}

        def lasting(name: Name) -> Name:
            is_passing = self.views[name].memory in passing
            return self._copy(name, first, self.graph.nodes[name].layout) if is_passing else name

        carried = dict(zip(first.nexts, first.carries, strict=True))
        for leave in self.graph.operators:
            if isinstance(leave, ops.Leave) and leave.block == self.block:
                self.views[leave.out] = self.views[carried.get(leave.x) or lasting(leave.x)]
        moves = [
            (lasting(name) if self.views[name].memory in first.carries else name, carry)
            for name, carry in zip(first.nexts, first.carries, strict=True)
            if self.views[name] != self.views[carry]
        ]
        for name, carry in moves:
            self._copy(name, first, slot=self.views[carry])

    def _copies_for(self, operator: Operator) -> list[tuple[Name, View]]:
        """What goes where. The start and the end of a loop are nothing else, nor is a concat."""
        match operator:
            case ops.Enter(out, initial) | ops.Carry(out, initial):
                return [(initial, self.views[out])]
            case ops.Collect(out, x, state):
                return [(x, _in_this_turn(self.views[out], state)), (x, self.views[state])]
            case ops.Concat() | ops.Append():
                return self._slots(operator)
        return []

    def _slots(self, joining: ops.Concat | ops.Append) -> list[tuple[Name, View]]:
        whole = self.views.setdefault(joining.out, _dense(self.graph.nodes[joining.out]))
        is_concat = isinstance(joining, ops.Concat)
        start = joining.at if isinstance(joining, ops.Append) else 0
        slots = []
        rank = len(whole.shape)
        for name in joining.reads if is_concat else joining.reads[1:]:
            shape = self.graph.nodes[name].shape
            starts = tuple(start if axis == joining.axis else 0 for axis in range(rank))
            slots.append((name, _sliced(whole, starts, (1,) * rank, shape)))
            start += shape[joining.axis]
        return slots

    def _place_parts(self) -> None:
        """Let an operator write straight into the concat or the state that takes its result."""
        uses = Counter(name for operator in self.graph.operators for name in operator.reads)
        outputs = set(self.graph.outputs.values())
        in_blocks = self.graph.in_blocks
        for joining in reversed(self.graph.operators):
            if not isinstance(joining, ops.Concat | ops.Append):
                continue
            if isinstance(joining, ops.Append) and uses[joining.state] > 1:
                continue  # its maker may be reading the state
            for part, slot in self._slots(joining):
                name, view = self._behind_aliases(part, slot)
                producer = self.producers.get(name)
                is_free = name not in self.views and name not in outputs
                # Within a concat of concats, the verifier could not tell all parts apart.
                is_simple = not isinstance(producer, ops.Concat) or uses[name] == 1
                is_made = not isinstance(producer, ops.Alias | ops.Carry | ops.Leave)
                is_as_often = in_blocks.get(name) == in_blocks.get(joining.out)
                if is_free and is_simple and is_made and is_as_often:
                    self.views[name] = view

    def _behind_aliases(self, name: Name, view: View) -> tuple[Name, View]:
        """The tensor of which this is a reshape or a transpose, and its view if this has `view`.

        It looks behind a transpose only if the maker would still write whole runs.
        """
        found = name, view
        is_turned = False
        while isinstance(alias := self.producers.get(name), ops.Reshape | ops.Transpose):
            x = self.graph.nodes[alias.x]
            if isinstance(alias, ops.Transpose):
                is_turned = True
                strides = tuple(view.strides[alias.order.index(axis)] for axis in range(x.rank))
                view = replace(view, shape=x.shape, strides=strides)
            elif behind := _reshaped(view, x.shape):
                view = behind
            else:
                break
            name = x.name
            innermost = [axis for axis in x.layout if x.shape[axis] > 1][-1:]
            if not is_turned or all(view.strides[axis] == 1 for axis in innermost):
                found = name, view
        return found

    def _alias(self, alias: ops.Alias, out: Node) -> View:
        view = self.views[alias.x]
        match alias:
            case ops.Transpose(order=order):
                return replace(view, shape=out.shape, strides=tuple(view.strides[i] for i in order))
            case ops.Slice(starts=starts, steps=steps):
                return _sliced(view, starts, steps, out.shape)
            case ops.Turn(state=state):
                return _in_this_turn(view, state)
            case ops.Broadcast():
                strides = (*[0] * (out.rank - len(view.shape)), *canonical(view).strides)
                return replace(view, shape=out.shape, strides=strides)
        if reshaped := _reshaped(view, out.shape):
            return reshaped
        x = self.graph.nodes[alias.x]
        copy = self._copy(x.name, alias, layouts_for_reshape(x.shape, x.layout, out.shape)[0])
        reshaped = _reshaped(self.views[copy], out.shape)
        assert reshaped
        return reshaped

    def _copy(
        self, name: Name, cause: Operator, layout: Layout = (), slot: View | None = None
    ) -> Name:
        source = self.result.nodes[name]
        nodes = self.result.nodes
        copy = Node("tensor", Name(f"copy{len(nodes)}"), source.dtype, source.shape, layout)
        nodes[copy.name] = copy
        self.views[copy.name] = slot or _dense(copy)
        self._add_work(ops.Map(copy.name, (name,), IDENTITY, **cause.origin))
        return copy.name

    def _block_of(self, name: Name) -> int | None:
        return self.result.blocks.get(name, self.graph.in_blocks.get(name))

    def _as_output(self, name: Name) -> Name:
        """The node whose memory holds exactly this tensor, row-major."""
        view = self.views[name]
        node = self.graph.nodes[name]
        owner = self.result.nodes[Name(view.memory)]
        flat = _reshaped(view, (node.size,))
        computed = owner.constant is None and owner.name not in self.graph.inputs.values()
        whole = owner.size == node.size and flat and (flat.strides == (1,) or node.size == 1)
        computed &= owner.name not in self.result.kept
        is_carried = isinstance(self.producers.get(owner.name), ops.Carry)
        computed &= not is_carried and self._block_of(owner.name) == self.block
        if computed and whole and owner.name not in self.result.outputs.values():
            return owner.name
        return self._copy(name, self.producers[name], row_major(node.rank))
