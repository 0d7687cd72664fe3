"""Random networks on random small chips, against three independent oracles."""

from dataclasses import replace

import numpy as np
import pytest

import lite_mlu
from mlu_bridges.graph.text import parse_graph, print_graph
from mlu_bridges.kernel.text import parse_kernel, print_kernel
from mlu_sim.execution import Executable
from mlu_sim.isa.text import assemble, disassemble
from mlu_sim.reference.clock import PlainClock
from mlu_sim.reference.machine import run_plainly
from mlu_sim.timing import measure
from mlu_sim.verifier import verify
from support.graphs import assert_close, onnxruntime_outputs
from support.random_graphs import RandomNet, chip_that_groups, random_chip


def built(seed, length):
    grown = RandomNet(seed, length)
    model = lite_mlu.load(grown.net.model(*grown.outputs), overrides=random_chip(seed))
    return model.plan({name: x.shape for name, x in grown.net.feeds.items()}).builds


@pytest.mark.parametrize("seed", range(80))
def test_values_are_onnxruntimes(seed):
    grown = RandomNet(seed)
    proto, feeds = grown.net.model(*grown.outputs), grown.net.feeds
    result = lite_mlu.load(proto, overrides=random_chip(seed)).run(feeds)
    assert {op.type for op in result.report.host_ops} <= {"Cast"}
    for got, want in zip(result.outputs.values(), onnxruntime_outputs(proto, feeds), strict=True):
        assert_close(got, want, 1e-4)


def check_against_the_reference_machine(build, seed):
    random = np.random.default_rng(seed)
    inputs = {b.name: random.random(b.shape).astype(b.dtype) for b in build.program.inputs}
    expected = run_plainly(build.program, inputs)
    for name, got in Executable(build.timing().verified).run(inputs).items():
        assert_close(got, expected[name], 1e-4)


@pytest.mark.parametrize("seed", range(100, 120))
def test_values_are_those_of_one_instruction_at_a_time(seed):
    for build in built(seed, 4):
        check_against_the_reference_machine(build, seed)


@pytest.mark.parametrize("seed", range(200, 225))
def test_cycles_are_those_of_one_cycle_at_a_time(seed):
    for build in built(seed, 3):
        assert build.timing().ends == PlainClock(build.program).run()


@pytest.mark.parametrize("seed", range(300, 315))
def test_graphs_kernels_and_programs_parse_back(seed):
    for build in built(seed, 7):
        valueless = {name: replace(node, constant=None) for name, node in build.graph.nodes.items()}
        assert parse_graph(print_graph(build.graph)) == replace(build.graph, nodes=valueless)
        for launch in build.launches:
            assert parse_kernel(print_kernel(launch.kernel)) == launch.kernel
        constants = {name: get() for name, get in build.program.data.items()}
        again = assemble(disassemble(build.program), constants)
        assert again == build.program
        assert measure(verify(again)).cycles == build.timing().cycles


def check_grouped(seed):
    """Whether any layer ran in chunks."""
    grown = RandomNet(seed)
    proto, feeds = grown.net.model(*grown.outputs), grown.net.feeds
    model = lite_mlu.load(proto, overrides=chip_that_groups(seed))
    result = model.run(feeds)
    for got, want in zip(result.outputs.values(), onnxruntime_outputs(proto, feeds), strict=True):
        assert_close(got, want, 1e-4)
    shapes = {name: x.shape for name, x in feeds.items()}
    assert result.report.macs == model.with_options(grouping=False).estimate(shapes).macs
    grouped = [b for b in model.plan(shapes).builds if any(own.repeats for own in b.launches)]
    for build in grouped:
        check_against_the_reference_machine(build, seed)
    return bool(grouped)


@pytest.mark.parametrize("first", range(400, 460, 15))
def test_grouped_schedules(first):
    assert sum(map(check_grouped, range(first, first + 15))) >= 3
