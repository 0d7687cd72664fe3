"""Passes, as text in and text out."""

import re
import textwrap
from dataclasses import replace

import numpy as np
import pytest

from mlu_bridges.graph.constants import Constant
from mlu_bridges.graph.spec import fault_in
from mlu_bridges.graph.text import parse_graph, print_graph
from mlu_bridges.passes import Pass, optimize, pipeline_for
from mlu_bridges.passes.affine import fold_affine
from mlu_bridges.passes.axpy import find_axpy
from mlu_bridges.passes.fusion import fuse
from mlu_bridges.passes.layouts import assign_layouts
from mlu_bridges.passes.repeats import merge_repeats
from mlu_bridges.passes.scales import propagate_scales
from mlu_bridges.techniques import Techniques
from mlu_sim.chip import load_chip


def after(rewrite, text, starting=("a =", "b =", "c =", "y =", "z =")):
    lines = print_graph(rewrite(parse_graph(textwrap.dedent(text)))).splitlines()
    return [line for line in lines if line.startswith(starting)]


def test_bias_activation_and_requantization_become_the_epilogue():
    text = """
        tensor x: int8[4, 8]
        filter w: int8[3, 8]
        const bias: float32[3]
        tensor a: int32[4, 3]
        tensor b: float32[4, 3]
        tensor y: int8[4, 3]
        input "x" = x
        a = matmul x, w, layer="fc", ops=["Gemm"]
        b = map [a, bias], {p, q -> s = add(p, q); r = max(s, 0)}, layer="act", ops=["Relu"]
        y = convert [b], alpha=0.5
        output "y" = y
    """
    assert after(fuse, text) == [
        "y = matmul x, w, epilogue={x0, x1 -> s0 = add(x0, x1); s1 = max(s0, 0); "
        "s2 = mul(s1, 0.5); s3 = round(s2); "
        's4 = saturate.int8(s3)}, extras=[bias], layer="fc", ops=["Gemm", "Relu"]'
    ]


def test_fusion_keeps_the_rounding_of_what_it_removes():
    text = """
        tensor x: float16[4]
        tensor a: float16[4]
        tensor y: float16[4]
        input "x" = x
        a = map [x], {p -> r = exp(p)}
        y = map [a, x], {p, q -> r = sub(p, q)}
        output "y" = y
    """
    assert after(fuse, text) == [
        "y = map [x], {x0 -> s0 = exp(x0); s1 = cast.float16(s0); s2 = sub(s1, x0)}"
    ]
    assert len(after(fuse, text + '    output "a" = a')) == 2


def test_a_widening_is_repeated_rather_than_stored():
    text = """
        tensor x: int8[4]
        tensor a: float32[4]
        tensor y: float32[4]
        tensor z: float32[1]
        input "x" = x
        a = convert [x], alpha=2.0
        y = map [a], {p -> r = neg(p)}
        z = reduce [a], "add", [0]
        output "y" = y
        output "z" = z
    """
    assert [line.split(",")[0] for line in after(fuse, text)] == ["y = map [x]", "z = reduce [x]"]


def test_a_scale_then_an_add_is_an_axpy():
    text = """
        tensor p: float32[4]
        tensor q: float32[4]
        tensor y: float32[4]
        y = map [p, q], {p, q -> s = mul(q, 2.5); r = add(p, s)}
    """
    assert after(find_axpy, text) == ["y = axpy [q, p], alpha=2.5"]
    assert after(find_axpy, text.replace("add(p, s)", "add(q, s)"))[0].startswith("y = map")


def test_repeats_are_merged():
    text = """
        tensor x: float32[4]
        tensor a: int8[4]
        tensor b: int8[4]
        tensor y: int8[8]
        input "x" = x
        a = convert [x], alpha=2.0, layer="one"
        b = convert [x], alpha=2.0, layer="two"
        y = concat [a, b], 0
        output "y" = y
    """
    assert after(merge_repeats, text)[1:] == ["y = concat [a, a], 0"]


def test_a_pass_that_breaks_the_graph_is_named():
    lines = ["tensor x: int8[4]", "tensor a: int8[4]", "tensor y: int8[4]", 'input "x" = x']
    graph = parse_graph("\n".join([*lines, "a = convert [x]", "y = convert [a]", 'output "y" = y']))
    backwards = Pass("reverse", lambda graph: replace(graph, operators=graph.operators[::-1]))
    assert len(optimize(graph, pipeline_for(load_chip("mlu370"), Techniques())).operators) == 1
    with pytest.raises(AssertionError, match=r"pass reverse .* y reads a before"):
        optimize(graph, [backwards])


def test_layouts_change_only_at_the_edges():
    text = """
        tensor x: float32[1, 3, 8, 8]
        filter w: float32[3, 3, 1, 1] NHWC
        tensor a: float32[1, 3, 8, 8]
        tensor b: float32[1, 3, 8, 8]
        tensor y: float32[1, 3, 4, 4]
        input "x" = x
        a = conv x, w, [1, 1], [1, 1], [0, 0]
        b = map [a], {p -> r = neg(p)}
        y = pool b, "max", [2, 2], [2, 2], [1, 1], [0, 0]
        output "y" = y
    """
    layouts = [line.split()[-1] for line in after(assign_layouts, text, "tensor")]
    assert layouts == ["NCHW", "NHWC", "NHWC", "NCHW"]


def test_a_batch_norm_joins_the_scale_and_the_bias_before_it():
    graph = parse_graph(
        """
        tensor x: float32[4, 2]
        const s: float32[2]
        const t: float32[2]
        const u: float32[]
        tensor a: float32[4, 2]
        tensor y: float32[4, 2]
        input "x" = x
        a = affine x, s, t
        y = affine a, u, u, layer="norm"
        output "y" = y
        """
    )
    values = {"s": [2, 3], "t": [-1, 5], "u": 10}
    known = {
        n: replace(graph.nodes[n], constant=Constant.of(np.float32(v))) for n, v in values.items()
    }
    folded = fold_affine(replace(graph, nodes=graph.nodes | known))
    assert print_graph(folded).splitlines()[-2] == (
        'y = map [x, n6, n7], {x0, x1, x2 -> s0 = mul(x0, x1); s1 = add(s0, x2)}, layer="norm"'
    )
    assert [folded.nodes[n].constant.array().tolist() for n in ("n6", "n7")] == [[20, 30], [0, 60]]


def test_movement_and_pooling_work_on_the_codes():
    text = """
        tensor x: int8[1, 4, 6]
        filter w: int8[2, 4]
        tensor a: float32[1, 4, 6]
        tensor b: float32[1, 4, 3]
        tensor z: float32[1, 3, 4]
        tensor c: int8[1, 3, 4]
        tensor y: int32[1, 3, 2]
        input "x" = x
        a = dequantize x, 0.5
        b = pool a, "max", [2], [2], [1], [0]
        z = transpose b, [0, 2, 1]
        c = codes z
        y = matmul c, w
        output "y" = y
        output "z" = z
    """
    assert after(propagate_scales, text, ("n", "y =", "z =")) == [
        'n7 = pool x, "max", [2], [2], [1], [0]',
        "n8 = transpose n7, [0, 2, 1]",
        "z = convert [n8], alpha=0.5",
        "y = matmul n8, w",
    ]


@pytest.mark.parametrize(
    ("result", "operator", "rule"),
    [
        ("bool[7, 7, 7]", "matmul x, w", r"must be \[M, K\] and \[N, K\]"),
        ("float32[4, 5]", "matmul x, x", r"result must be \[M, N\]"),
        ("float32[4, 4]", "matmul x, q", "must have a format"),
        ("float32[4, 4]", "matmul x, x, x_zero=3", "Only integers"),
        ("float32[4, 4]", "matmul x, x, extras=[x]", "must take the sums and the extras"),
        ("float32[4, 8]", "conv x, x, [1], [1], [0]", "must have a window"),
        ("float32[4, 8]", 'pool x, "max", [2], [1], [1], [0]', "must have a window"),
        ("float32[4, 2]", 'reduce [x], "add", [1]', "size 1 along the axes"),
        ("float32[4, 4]", "convert [x]", "must broadcast"),
        ("float32[4, 8]", "axpy [x]", "must take the inputs"),
        ("float32[4, 8]", "affine x, x, x", "must be constant"),
        ("float32[4, 8]", "dequantize x, 1.0", "must be integers"),
        ("float32[4, 8]", "gather x, x, 0", "int32 or int64"),
        ("int8[4, 8]", "pad x, [0, 0]", "type must stay"),
        ("float32[8, 4]", "concat [x], 0", "differ only along"),
        ("float32[4, 8]", "transpose x, [1, 0]", "sizes must follow"),
        ("float32[33]", "reshape x", "number of elements"),
        ("float32[4, 4]", "slice x, [0, 2], [1, 2]", "must lie inside"),
        ("float32[8, 8]", "broadcast x", "must broadcast"),
    ],
)
def test_the_spec_has_a_rule_for_each_operator(result, operator, rule):
    nodes = f"tensor x: float32[4, 8]\nconst w: int8[3, 5]\nconst q: int8[4, 8]\ntensor y: {result}"
    graph = parse_graph(f'{nodes}\ninput "x" = x\ny = {operator}\noutput "y" = y')
    assert re.search(rule, fault_in(graph))
