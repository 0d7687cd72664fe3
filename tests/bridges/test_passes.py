"""Passes, as text in and text out."""

import textwrap
from dataclasses import replace

import pytest

from mlu_bridges.graph.text import parse_graph, print_graph
from mlu_bridges.passes import Pass, optimize
from mlu_bridges.passes.axpy import find_axpy
from mlu_bridges.passes.fusion import fuse
from mlu_bridges.passes.layouts import assign_layouts
from mlu_bridges.passes.repeats import merge_repeats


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
    assert len(optimize(graph).operators) == 1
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
