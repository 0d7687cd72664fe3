"""Programs that several cards run, and what passes between those."""

import numpy as np
import pytest

from mlu_sim.errors import Error
from mlu_sim.execution import Executable
from mlu_sim.isa.text import assemble, disassemble, load_program, save_program
from mlu_sim.reference.clock import PlainClock
from mlu_sim.reference.machine import run_plainly
from mlu_sim.timing import measure
from mlu_sim.verifier import verify
from support.graphs import floats

CHIP = """\
chip "dram.kind", "ideal"
chip "interconnect.bytes_per_second", 1e9
chip "interconnect.latency_seconds", 1e-7
chip "interconnect.cards_per_server", 4
chip "interconnect.network_bytes_per_second", 5e8
chip "interconnect.network_latency_seconds", 3e-7
"""
X = floats(8, 12)
DRAM_LATENCY = 300


def text_of(line, size=12, cards=8, output=""):
    word, _, rest = line.partition(" ")
    return f"""{CHIP}cards {cards}
input x, "x", float32, [12], dealt=true
output y, "y", float32, [{size}], dealt=true{output}

kernel "a", [], cores=1
  barrier exchange
  {word} y[0]:float32[{size}] by [1], x[0]:float32[12] by [1], {rest}
end
"""


PAIRS = X.reshape(2, 2, 2, 12)  # [server, member, neighbouring pair]
FOURS = X.reshape(2, 4, 4, 3)  # [server, sender, receiver]
CASES = [
    ("all_reduce 8", 12, np.tile(X.sum(0), (8, 1))),
    ("all_reduce 4, kind=max", 12, X.reshape(2, 4, 12).max(1).repeat(4, 0)),
    ("all_reduce 2, spacing=2", 12, PAIRS.sum(1, keepdims=True).repeat(2, 1)),
    ("all_gather 4", 48, X.reshape(2, 48).repeat(4, 0)),
    ("all_gather 2, spacing=4", 24, np.tile(np.c_[X[:4], X[4:]], (2, 1))),
    ("reduce_scatter 4", 3, FOURS.sum(1)),
    ("all_to_all 4", 12, FOURS.transpose(0, 2, 1, 3)),
]


@pytest.mark.parametrize(("line", "size", "expected"), CASES, ids=[case[0] for case in CASES])
def test_each_collective_gives_its_values_and_the_plain_clocks_cycles(line, size, expected):
    program = assemble(text_of(line, size))
    verified = verify(program)
    values = Executable(verified).run({"x": X})["y"]
    np.testing.assert_allclose(values, expected.reshape(8, size), atol=1e-6)
    np.testing.assert_array_equal(values, run_plainly(program, {"x": X})["y"])
    assert measure(verified).ends == PlainClock(program).run()
    assert assemble(disassemble(program)) == program


@pytest.mark.parametrize(
    ("line", "size", "cycles", "sent"),
    [
        ("all_reduce 4", 12, 100 + 3 * 48, 3 * 48),
        ("reduce_scatter 4", 3, 100 + 3 * 12, 3 * 12),
        ("all_gather 8", 96, 300 + 4 * 48 * 2, 7 * 48),  # the network takes longer
        ("all_reduce 2, spacing=4", 12, 300 + 48 * 2, 48),
    ],
)
def test_an_exchange_takes_one_latency_and_the_time_of_its_bytes(line, size, cycles, sent):
    timing = measure(verify(assemble(text_of(line, size))))
    assert timing.cycles - DRAM_LATENCY in (cycles, cycles + 1)  # seconds are rounded up
    assert timing.kernels[0].usage.interconnect_bytes == sent
    assert [(own.mnemonic, own.queue) for own in timing.activities()] == [
        (line.split()[0], "exchange")
    ]


@pytest.mark.parametrize(("to", "cycles"), [(2, 100 + 48), (4, 300 + 96)])
def test_a_send_takes_the_network_only_to_another_server(to, cycles):
    verified = verify(assemble(text_of(f"send {to}", cards=2, output=", remote=true")))
    assert measure(verified).cycles - DRAM_LATENCY in (cycles, cycles + 1)
    np.testing.assert_array_equal(Executable(verified).run({"x": X[:2]})["y"], X[:2])


BESIDE = """
kernel "b", [], cores=1
  {barrier}
  load nram[0]:float32[12] by [1], {source}[0]:float32[12] by [1] @ [0]
end
"""


def test_a_kernel_without_barriers_runs_beside_an_exchange_unless_it_needs_the_result():
    def cycles(**parts):
        program = assemble(text_of("all_reduce 4") + BESIDE.format(**parts))
        timing = measure(verify(program))
        assert timing.ends == PlainClock(program).run()
        return timing.durations.tolist()

    assert cycles(barrier="", source="x")[1] == 0
    assert cycles(barrier="barrier load", source="y")[1] > DRAM_LATENCY
    with pytest.raises(Error, match="Race on y"):
        cycles(barrier="", source="y")


def in_a_loop(text):
    return text.replace("  all_reduce", "  loop i, 2\n  all_reduce") + "end\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (text_of("all_reduce 4", cards=3), "Deadlock: the last group waits for card 3"),
        (text_of("all_reduce 2, spacing=4", cards=4), "Deadlock: .* card 7, and only 4"),
        (in_a_loop(text_of("all_reduce 4")), "Deadlock: an exchange is in a loop"),
        (text_of("all_reduce 4", output=", remote=true"), "Deadlock: the next stage waits"),
        (text_of("send 8"), "fills a whole remote output"),
        (text_of("send 2", output=", remote=true"), "come after"),
        (text_of("all_gather 4"), "sizes do not agree"),
        (text_of("reduce_scatter 8", 1), "sizes do not agree"),
        (text_of("all_reduce 1"), "several cards"),
        (text_of("all_reduce 4").replace("  barrier exchange\n", ""), "a barrier and its"),
        (text_of("all_reduce 4").replace("cores=1", "cores=2"), "one core"),
        (text_of("all_reduce 4").replace(", x[0]", ", y[0]"), "overlaps its source"),
        (text_of("all_reduce 4").replace("y[0]", "x[0]"), "read-only"),
        (text_of("all_reduce 4").replace("x[0]", "x[4]"), "Overflow"),
        (text_of("all_reduce 4", cards=0), "1 to 1,024 cards"),
    ],
    ids=lambda value: value[:24] if len(value) < 60 else "",
)
def test_the_verifier_refuses(text, message):
    with pytest.raises(Error, match=message):
        verify(assemble(text))


def test_each_cards_constants_are_saved_with_the_program(tmp_path):
    text = text_of("all_reduce 8").replace("input x", "constant x")
    save_program(assemble(text, {"x": X}), tmp_path / "sum.s")
    values = Executable(verify(load_program(tmp_path / "sum.s"))).run({})["y"]
    np.testing.assert_allclose(values[5], X.sum(0), atol=1e-6)
