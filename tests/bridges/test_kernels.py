"""The kernel IR: its text, its spec, and each pass as text in and text out."""

import textwrap
from dataclasses import replace

import numpy as np
import pytest

import lite_mlu
from mlu_bridges.kernel.collapse import collapse
from mlu_bridges.kernel.launch import Address, Launch
from mlu_bridges.kernel.spec import fault_in
from mlu_bridges.kernel.templates import template_of
from mlu_bridges.kernel.text import parse_kernel, print_kernel
from mlu_bridges.lowering.buffer import buffer
from mlu_bridges.lowering.pipeline import pipeline
from mlu_bridges.lowering.program import lower
from mlu_bridges.lowering.synchronize import synchronize
from mlu_bridges.tiling.search import scheduled
from mlu_bridges.tiling.tile import Grid, Tiling, tile
from mlu_sim.chip import load_chip
from mlu_sim.execution import Executable
from mlu_sim.isa.program import Buffer, Parameter, Program
from mlu_sim.verifier import verify
from support.graphs import floats

PRODUCT = """
axis m, 8, "rows"
axis n, 4, "columns"
axis k, 6, "sum"
tensor w, float32, [n, k], [4, 6], [6, 1], constant=true
tensor x, float32, [m, k], [8, 6], [6, 1]
tensor y, float32, [m, n], [8, 4], [4, 1]
matmul y, x, w, n, k
"""
NEGATION = """
axis a, 8, "rows", tile=2
tensor x, float32, [a], [8], [1]
tensor y, float32, [a], [8], [1]
loop rows, [a], cores=2
  map y, [x], {x0 -> s0 = neg(x0)}
end
"""


def body_of(kernel):
    return "\n".join(print_kernel(kernel).splitlines()[len(kernel.declarations) :])


def lines(text):
    return textwrap.dedent(text).strip()


def test_collapse_joins_axes_that_are_one_run_in_every_tensor():
    kernel = parse_kernel("""
        axis a, 2, "rows"
        axis b, 3, "rows"
        axis c, 5, "rows"
        tensor x, int8, [a, b, c], [2, 3, 5], [24, 8, 1]
        tensor y, int8, [a, b, c], [2, 3, 5], [15, 5, 1]
        map y, [x], {x0 -> s0 = neg(x0)}
    """)
    assert print_kernel(collapse(kernel)).strip() == lines("""
        axis b, 6, "rows"
        axis c, 5, "rows"
        tensor x, int8, [b, c], [6, 5], [8, 1]
        tensor y, int8, [b, c], [6, 5], [5, 1]
        map y, [x], {x0 -> s0 = neg(x0)}
    """)


def test_tile_deals_rows_to_cores_and_carries_a_sum_that_it_cuts():
    tiled = tile(parse_kernel(PRODUCT), Tiling({"m": 2, "n": 4, "k": 2}, Grid(2, 1)))
    assert "buffer sums, float32, [m, n], carried=true" in print_kernel(tiled)
    assert body_of(tiled) == lines("""
        loop rows, [m], cores=2
          loop sum, [k], stop=1
            matmul sums, x, w, n, k
          end
          loop sum, [k], first=1, stop=2
            matmul sums, x, w, n, k, partial=sums
          end
          loop sum, [k], first=2
            matmul y, x, w, n, k, partial=sums
          end
        end
    """)


def test_buffer_copies_each_tile_in_the_loop_where_it_changes():
    tiled = tile(parse_kernel(PRODUCT), Tiling({"m": 2, "n": 4, "k": 6}, Grid(2, 1)))
    assert body_of(buffer(tiled)) == lines("""
        copy w_tile, w
        loop rows, [m], cores=2
          copy x_tile, x
          matmul y_tile, x_tile, w_tile, n, k
          copy y, y_tile
        end
    """)


def test_buffer_passes_what_a_cluster_shares_through_its_sram():
    tiled = tile(parse_kernel(PRODUCT), Tiling({"m": 2, "n": 4, "k": 6}, Grid(4, 1, sharers=4)))
    assert body_of(buffer(tiled)).startswith("copy w_shared, w\ncopy w_tile, w_shared\n")


def test_weights_load_ahead_of_the_barrier_if_each_core_has_one_tile():
    kernel = scheduled(parse_kernel(PRODUCT), Tiling({"m": 8, "n": 2, "k": 6}, Grid(1, 2)))
    body = [line.strip() for line in body_of(synchronize(kernel, ["w_tile"])).splitlines()]
    loads = [line for line in body if line in ("copy w_tile, w", "barrier load", "copy x_tile, x")]
    assert loads == ["copy w_tile, w", "barrier load", "copy x_tile, x"]


def test_pipeline_gives_a_second_bank_only_to_what_is_filled_again():
    kernel = scheduled(parse_kernel(PRODUCT), Tiling({"m": 2, "n": 4, "k": 6}, Grid(2, 1)))
    assert {own.name: own.banks for own in kernel.buffers} == {
        "w_tile": 1,
        "x_tile": 2,
        "y_tile": 2,
    }


def test_synchronize_hands_each_bank_from_queue_to_queue():
    assert body_of(synchronize(pipeline(buffer(parse_kernel(NEGATION))))) == lines("""
        barrier compute
        loop rows, [a], cores=2
          barrier load
          wait load, "x_tile_free", credit=2
          copy x_tile, x
          signal load, "x_tile_full"
          wait compute, "x_tile_full"
          wait compute, "y_tile_free", credit=2
          map y_tile, [x_tile], {x0 -> s0 = neg(x0)}
          signal compute, "y_tile_full"
          wait store, "y_tile_full"
          copy y, y_tile
          signal store, "y_tile_free"
          signal compute, "x_tile_free"
        end
    """)


def run(kernel, inputs, **arguments):
    addresses = {tensor.name: Address(tensor.name, 0) for tensor in kernel.tensors}
    chip = load_chip("mlu370")
    kernels = lower([Launch(kernel, addresses, "k", ())], chip)
    buffers = {t.name: Buffer(t.name, t.name, t.dtype, t.shape) for t in kernel.tensors}
    result = buffers.pop("y")
    program = Program(chip, tuple(buffers.values()), (result,), (), 0, 0, kernels)
    given = (Parameter(p.name, p.low, p.high, arguments[p.name]) for p in kernel.parameters)
    program = replace(program, parameters=tuple(given))
    return Executable(verify(program)).run(inputs)["y"]


@pytest.mark.parametrize("length", [1, 4, 7, 10])
def test_two_products_with_a_carried_value_and_a_length_given_at_launch(length):
    kernel = parse_kernel("""
        parameter length, 1, 10
        axis m, 5, "rows"
        axis j, 10, "sum", stop=length
        axis d, 3, "whole"
        axis e, 2, "whole"
        tensor q, float32, [m, d], [5, 3], [3, 1]
        tensor k, float32, [j, d], [10, 3], [3, 1]
        tensor v, float32, [j, e], [10, 2], [2, 1]
        tensor y, float32, [m, e], [5, 2], [2, 1]
        tensor start, float32, [m, e], [5, 2], [2, 1]
        buffer scores, float32, [m, j]
        buffer total, float32, [m, e], carried=true
        map total, [start], {x0 -> s0 = copy(x0)}
        matmul scores, q, k, j, d
        matmul total, scores, v, e, j, partial=total
        map y, [total], {x0 -> s0 = neg(x0)}
    """)
    kernel = scheduled(kernel, Tiling({"m": 2, "j": 4, "d": 3, "e": 2}, Grid(2, 1)))
    assert fault_in(kernel) is None
    q, k, v, start = floats(5, 3), floats(10, 3), floats(10, 2), floats(5, 2)
    got = run(kernel, {"q": q, "k": k, "v": v, "start": start}, length=length)
    np.testing.assert_allclose(got, -(start + q @ k[:length].T @ v[:length]), atol=1e-5)


@pytest.mark.parametrize(
    ("old", "new", "rule"),
    [
        ('axis n, 4, "columns"', 'axis m, 4, "columns"', "m must be declared once"),
        ('8, "rows"', '8, "rows", tile=9', "must fit in it"),
        ('8, "rows"', '8, "whole", tile=2', "must not be cut"),
        ('8, "rows"', '8, "rows", tile=2', "inside a loop over m"),
        ('6, "sum"', '6, "sum", stop=length', "must be known"),
        ("[m, k], [8, 6]", "[m, j], [8, 6]", "follow the kernel's axes"),
        ("[8, 6], [6, 1]", "[8, 6], [1]", "a size and a stride"),
        ("x, float32", "x, int8", "a format"),
        ("y, x, w", "y, z, w", "z must be declared"),
        ("y, x, w", "w, x, x", "constant must not be written"),
        ("x, w, n, k", "x, w, m, k", "x must not follow the columns"),
        ("n, k\n", "n, k, extras=[x]\n", "epilogue must take"),
        ("matmul y, x, w, n, k", "copy y, x", "must keep type and dims"),
        ("matmul y, x, w, n, k", "map y, [x], {a -> b = neg(a)}", "Only a sum may drop"),
        ("matmul y, x, w, n, k", "loop s, [k], cores=2\nend", "on one core"),
        ("matmul y, x, w, n, k", "barrier compute", "no waits"),
    ],
)
def test_the_spec_names_the_rule_that_is_broken(old, new, rule):
    assert fault_in(parse_kernel(PRODUCT)) is None
    assert rule in fault_in(parse_kernel(PRODUCT.replace(old, new)))


@pytest.mark.parametrize(
    ("text", "cause"),
    [("end", "no loop to end"), ("loop a, [a]", "'end' is missing"), ("axes a", "axis")],
)
def test_bad_text_is_refused(text, cause):
    with pytest.raises(lite_mlu.Error, match=cause):
        parse_kernel(text)


def test_kernels_that_differ_only_in_their_numbers_are_one_template():
    def scaled(step):
        return template_of(parse_kernel(f"{PRODUCT.rstrip()}, epilogue={{a -> b = {step}}}"))

    assert scaled("mul(a, 2.0)") == scaled("mul(a, 0.3)") != scaled("exp(a)")
    longer = replace(scaled("exp(a)"), axes=parse_kernel(PRODUCT.replace("8", "9")).axes)
    assert longer != scaled("exp(a)")
