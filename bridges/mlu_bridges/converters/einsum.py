"""Einsum, as products of two operands at a time. Transposes between them are free."""

import math
import operator
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np

from mlu_bridges.builder import Builder
from mlu_bridges.converters.experts import gathered
from mlu_bridges.graph import Node
from mlu_bridges.registry import Op, bridge, valid
from mlu_sim.dtypes import INT32, is_float

# A letter, or for an axis under an ellipsis its place counted from the end.
Label = str | int
Product = Callable[[Builder, Node, Node], Node]


class _Term(NamedTuple):
    node: Node
    labels: list[Label]

    @property
    def sizes(self) -> dict[Label, int]:
        return dict(zip(self.labels, self.node.shape, strict=True))


def _labels(text: str, hidden: int) -> list[Label]:
    before, dots, after = text.partition("...")
    return [*before, *(range(-hidden, 0) if dots else ()), *after]


def _parsed(op: Op) -> tuple[list[_Term], list[Label]]:
    left, arrow, right = op.get("equation").replace(" ", "").partition("->")
    texts = left.split(",")
    valid(len(texts) == len(op.given), f"The equation has {len(texts)} operands.")
    terms = []
    for text, node in zip(texts, op.given, strict=True):
        terms.append(_Term(node, _labels(text, node.rank - len(text.replace("...", "")))))
        valid(len(terms[-1].labels) == node.rank, f"{text!r} does not fit {list(node.shape)}.")
    counts = Counter(label for term in terms for label in term.labels)
    if not arrow:
        right = "..." + "".join(sorted(c for c in counts if isinstance(c, str) and counts[c] == 1))
    result = _labels(right, sum(isinstance(label, int) for label in counts))
    valid(
        len(counts.keys() & result) == len(result), "The result has a letter twice, or a new one."
    )
    return terms, result


def _lined(graph: Builder, term: _Term, *groups: Sequence[Label]) -> Node:
    """With one axis for each group of labels."""
    order = [term.labels.index(label) for group in groups for label in group]
    sizes = [math.prod(term.sizes[label] for label in group) for group in groups]
    return graph.reshape(graph.transpose(term.node, order), sizes)


def _without_repeats(graph: Builder, term: _Term) -> _Term:
    """Its diagonal, for each label that it has twice."""
    node, labels = term
    second = next((i for i, label in enumerate(labels) if label in labels[:i]), None)
    if second is None:
        return term
    first, size = labels.index(labels[second]), node.shape[second]
    valid(node.shape[first] == size, f"The axes called {labels[first]!r} differ in size.")
    others = [axis for axis in range(node.rank) if axis not in (first, second)]
    square = graph.transpose(node, [*others, first, second])
    flat = graph.reshape(square, (*square.shape[:-2], size * size))
    diagonal = graph.take(flat, np.arange(size, dtype=INT32) * (size + 1), len(others))
    return _without_repeats(graph, _Term(diagonal, [labels[axis] for axis in (*others, first)]))


def _summed(graph: Builder, term: _Term, kept: Collection[Label]) -> _Term:
    """Over all other labels."""
    axes = [axis for axis, label in enumerate(term.labels) if label not in kept]
    long = [axis for axis in axes if term.node.shape[axis] != 1]
    sums = graph.cast(graph.reduce("add", term.node, long), term.node.dtype) if long else term.node
    labels = [label for label in term.labels if label in kept]
    return _Term(graph.reshape(sums, [term.sizes[label] for label in labels]), labels)


def _multiplied(
    graph: Builder, a: _Term, b: _Term, kept: Collection[Label], product: Product
) -> _Term:
    shared = [label for label in a.labels if label in b.labels]
    valid(all(a.sizes[label] == b.sizes[label] for label in shared), "The operands do not fit.")
    batch = [[label] for label in shared if label in kept]
    summed = [label for label in shared if label not in kept]
    rows, columns = ([label for label in own.labels if label not in shared] for own in (a, b))
    x, w = _lined(graph, a, *batch, rows, summed), _lined(graph, b, *batch, columns, summed)
    labels = [*(label for (label,) in batch), *rows, *columns]
    sizes = a.sizes | b.sizes
    out = graph.cast(product(graph, x, w), a.node.dtype)
    return _Term(graph.reshape(out, [sizes[label] for label in labels]), labels)


def _on_the_vector_unit(graph: Builder, x: Node, w: Node) -> Node:
    rows = graph.reshape(x, (*x.shape[:-1], 1, x.shape[-1]))
    columns = graph.reshape(w, (*w.shape[:-2], 1, *w.shape[-2:]))
    return graph.reduce("add", graph.map(operator.mul, rows, columns), [x.rank])


@bridge("Einsum")
def einsum(graph: Builder, op: Op) -> Node:
    terms, result = _parsed(op)
    terms = [_without_repeats(graph, term) for term in terms]
    sizes = {label: 1 for term in terms for label in term.labels}
    sizes |= {label: size for term in terms for label, size in term.sizes.items() if size != 1}
    needed = Counter([*result, *(label for term in terms for label in term.labels)])
    # An axis of size 1 broadcasts, so its term need not have the label.
    terms = [
        _summed(graph, term, [c for c, size in term.sizes.items() if size != 1 and needed[c] > 1])
        for term in terms
    ]
    product = gathered.real_matmul if is_float(op[0].dtype) else _on_the_vector_unit
    total, *rest = terms
    while rest:
        term, *rest = rest
        kept = {*result, *(label for own in rest for label in own.labels)}
        total = _multiplied(graph, total, term, kept, product)
    total = _summed(graph, total, result)
    ordered = _lined(graph, total, *([label] for label in result if label in total.labels))
    return graph.reshape(ordered, [sizes[label] for label in result])
