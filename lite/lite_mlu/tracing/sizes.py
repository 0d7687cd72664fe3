"""The sizes for which a traced graph holds.

Code that branches on a size leaves only one branch in its graph, and a guard that says when. ONNX
has no guards, so each free axis is confined to the sizes around its example that pass them all.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from lite_mlu.frontends.onnx_format import FreeAxis
from lite_mlu.network.ir import ANY_SIZE
from lite_mlu.tracing.needs import imported

_SEARCHED = 1 << 13  # sizes on each side of the example


@dataclass(eq=False)
class _Axis:
    name: str
    number: int  # among its input's axes
    example: int
    least: int
    most: int

    @property
    def ends(self) -> tuple[int, int]:
        return self.least, min(self.most, self.example + _SEARCHED)

    def confine(self, holds: Callable[[int], bool]) -> None:
        below = range(self.example - 1, max(self.least, self.example - _SEARCHED) - 1, -1)
        above = range(self.example + 1, self.ends[1] + 1)
        self.least = next((size + 1 for size in below if not holds(size)), self.least)
        self.most = next((size - 1 for size in above if not holds(size)), self.most)

    def withdraw_from(self, end: int) -> None:
        halfway = self.example + int((end - self.example) / 2)
        if end < self.example:
            self.least = halfway
        elif end > self.example:
            self.most = halfway


class _Guard(NamedTuple):
    axes: list[_Axis]
    test: Callable[..., bool]

    def holds(self, sizes: tuple[int, ...]) -> bool:
        try:
            return bool(self.test(*sizes))
        except ArithmeticError:
            return False

    def confine(self) -> None:
        for axis in dict.fromkeys(self.axes):
            axis.confine(self._along(axis))
        while corner := next((own for own in self._corners() if not self.holds(own)), None):
            if all(axis.example == end for axis, end in zip(self.axes, corner, strict=True)):
                return
            for axis, end in dict(zip(self.axes, corner, strict=True)).items():
                axis.withdraw_from(end)

    def _along(self, axis: _Axis) -> Callable[[int], bool]:
        return lambda n: self.holds(tuple(n if own is axis else own.example for own in self.axes))

    def _corners(self) -> Iterator[tuple[int, ...]]:
        distinct = list(dict.fromkeys(self.axes))
        for ends in itertools.product(*(axis.ends for axis in distinct)):
            yield tuple(ends[distinct.index(axis)] for axis in self.axes)


def traced_sizes(program: Any) -> dict[str, dict[int, FreeAxis]]:
    """By the name of each input, and by its free axes."""
    torch = imported("torch")
    inputs = {
        node.name: node.meta["val"].shape
        for node in program.graph.nodes
        if node.name in program.graph_signature.user_inputs and hasattr(node.meta["val"], "shape")
    }
    free = {
        (name, number): size.node
        for name, shape in inputs.items()
        for number, size in enumerate(shape)
        if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol
    }
    axes: dict[Any, _Axis] = {}
    for (name, number), node in free.items():
        axes.setdefault(node.expr, _axis_of(name, number, node, program))
    environments = {node.shape_env for node in free.values()}
    conditions = [own for environment in environments for own in _conditions(environment)]
    conditions = [own for own in conditions if own.free_symbols <= axes.keys()]
    for condition in conditions:
        _tie(sorted(condition.free_symbols, key=list(axes).index), axes)
    for condition in conditions:
        _guard(condition, axes).confine()
    sizes: dict[str, dict[int, FreeAxis]] = {name: {} for name in inputs}
    for (name, number), node in free.items():
        axis = axes[node.expr]
        sizes[name][number] = FreeAxis(axis.name, range(axis.least, axis.most + 1))
    return sizes


def _axis_of(name: str, number: int, node: Any, program: Any) -> _Axis:
    stated = program.range_constraints[node.expr]
    least = int(stated.lower) if stated.lower > 2 else 1  # PyTorch writes 2 where it knows no bound
    most = int(stated.upper) if stated.upper < ANY_SIZE.stop else ANY_SIZE[-1]
    return _Axis(f"{name}.{number}", number, node.hint or max(least, 2), least, most)


def _conditions(environment: Any) -> list[Any]:
    asserted = itertools.chain(*environment.deferred_runtime_asserts.values())
    found = (environment.replace(own.expr) for own in (*environment.guards, *asserted))
    return [own for own in dict.fromkeys(found) if own.free_symbols]


def _tie(symbols: list[Any], axes: dict[Any, _Axis]) -> None:
    """Like axes that meet in a guard, such as the batch of a text and of its mask, are one."""
    for pair in itertools.combinations(symbols, 2):
        kept, other = (axes[symbol] for symbol in pair)
        if (kept.number, kept.example) == (other.number, other.example):
            kept.least, kept.most = max(kept.least, other.least), min(kept.most, other.most)
            axes.update({symbol: kept for symbol, axis in axes.items() if axis is other})


def _guard(condition: Any, axes: dict[Any, _Axis]) -> _Guard:
    names = imported("torch.fx.experimental.symbolic_shapes").SYMPY_INTERP
    printer = imported("torch.utils._sympy.printers").PythonPrinter()
    symbols = list(condition.free_symbols)
    test = imported("sympy").lambdify(symbols, condition, [names], printer=printer)
    return _Guard([axes[symbol] for symbol in symbols], test)
