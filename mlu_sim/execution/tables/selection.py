"""The entries of a kernel's table that only pick a part of a constant, as an expert's number does.

Each picked part is a memory of its own to the host, whose address a run sets. So the calls that are
prepared for one token serve the next, whichever experts that meets.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from mlu_sim import isa
from mlu_sim.dtypes import Array
from mlu_sim.isa.index import Index, Operation, Variable, evaluate, greatest, least, variables_of
from mlu_sim.isa.operands import Box
from mlu_sim.isa.program import Let, Loop, Statement, instructions_in
from mlu_sim.trace import Scope, Trace
from mlu_sim.verifier.forms import indices_in


class Pick(NamedTuple):
    """A box's origin along one axis is an entry, perhaps with something added."""

    axis: int
    variable: Variable
    position: Index  # of the entry


class Selection(NamedTuple):
    picks: Mapping[Box, Pick]
    entries: Array  # as they were when it was found
    is_pick: Array  # by position, as is the next
    is_read_otherwise: Array
    limit: int  # any pick below this keeps each box inside its tensor

    def serves(self, entries: Array) -> bool:
        """Whether these give the same loops and tiles, and so have passed the same checks."""
        picks = entries[self.is_pick]
        are_inside = picks.min() >= 0 and picks.max() < self.limit
        return bool(are_inside and (entries == self.entries)[self.is_read_otherwise].all())


def selection_in(trace: Trace, constants: Collection[str]) -> Selection | None:
    """Of a verified kernel. None unless its picks all differ, since equal ones pass more checks."""
    assert trace.kernel.table
    entries = np.array(trace.kernel.table.assumed, np.int64)
    picks = _picks_in(trace.kernel.body, constants)
    is_pick, limit = np.zeros(len(entries), bool), np.iinfo(np.int32).max
    for site in trace.work:
        if isinstance(site.work, isa.Load) and (pick := picks.get(box := site.work.source)):
            scope, axis = site.scope, pick.axis
            is_pick.put(scope.value(pick.position), True, mode="clip")
            added = scope.value(box.origin[axis]) - scope.value(pick.variable)
            room = box.view.shape[axis] - greatest(added + scope.value(site.work.out.shape[axis]))
            is_inside = least(added) >= 0 and scope.stays_within(pick.position, 1, len(entries))
            limit = min(limit, room + 1 if is_inside else 0)
    if not len(set(entries[is_pick].tolist())) == is_pick.sum() > 0:
        return None
    is_read = _read_otherwise(trace, picks.values(), len(entries))
    selection = Selection(picks, entries, is_pick, is_read, limit)
    return selection if selection.serves(entries) and not is_read[is_pick].any() else None


def _picks_in(body: Sequence[Statement], constants: Collection[str]) -> dict[Box, Pick]:
    """By the variables that hold an entry, and stand nowhere but in such origins."""
    definitions = set(_lets(body))
    names = Counter(let.name for let in definitions)
    positions = {
        Variable(let.name): let.value.right
        for let in definitions
        if names[let.name] == 1 and isinstance(let.value, Operation) and let.value.symbol == "entry"
    }
    picks, uses = {}, Counter[str]()
    for load in instructions_in(body):
        if not (isinstance(load, isa.Load) and load.source.view.memory in constants):
            continue
        box = load.source
        added = [(axis, _added_in(index)) for axis, index in enumerate(box.origin)]
        found = [Pick(axis, own, positions[own]) for axis, own in added if own in positions]
        if len(found) == 1 and isinstance(box.view.offset, int) and not load.held:
            picks[box] = found[0]
            uses[found[0].variable.name] += 1
    mentions = Counter(name for index in indices_in(body) for name in variables_of(index))
    return {
        box: own
        for box, own in picks.items()
        if uses[own.variable.name] == mentions[own.variable.name]
    }


def _lets(body: Sequence[Statement]) -> Iterator[Let]:
    for statement in body:
        if isinstance(statement, Let):
            yield statement
        elif isinstance(statement, Loop):
            yield from _lets(statement.body)


def _added_in(index: Index) -> Variable | None:
    match index:
        case Variable():
            return index
        case Operation("+", rest, Variable(name) as last) if name not in variables_of(rest):
            return last
    return None


def _read_otherwise(trace: Trace, picks: Collection[Pick], length: int) -> Array:
    """By position: whether any other index may look it up."""
    body, picking = trace.kernel.body, {pick.variable.name for pick in picks}
    lookups = Counter(position for index in indices_in(body) for position in _lookups_in(index))
    lookups -= Counter(next(_lookups_in(let.value)) for let in _lets(body) if let.name in picking)
    is_read = np.zeros(length, bool)
    for scope in {outer for site in trace.sites for outer in _outwards(site.scope)}:
        for position in (own for own in lookups if variables_of(own) <= scope.variables.keys()):
            is_read.put(evaluate(position, scope.variables), True, mode="clip")
    return is_read


def _lookups_in(index: Index) -> Iterator[Index]:
    """The positions, the outermost first."""
    if isinstance(index, Operation):
        if index.symbol == "entry":
            yield index.right
        yield from _lookups_in(index.left)
        yield from _lookups_in(index.right)


def _outwards(scope: Scope | None) -> Iterator[Scope]:
    while scope:
        yield scope
        scope = scope.parent
