"""Every card joins each exchange that another waits for, with operands that fit it."""

from collections import Counter
from collections.abc import Callable

from mlu_sim import isa, limits
from mlu_sim.dtypes import BOOL
from mlu_sim.errors import Error
from mlu_sim.isa.operands import View
from mlu_sim.isa.program import Kernel, Program, instructions_in, kernels_in
from mlu_sim.isa.text import spell_instruction
from mlu_sim.trace import Region, Trace
from mlu_sim.verifier.races import Access, Footprint, conflict, distinct_elements
from mlu_sim.verifier.signatures import expect, with_instruction

_BARRIER = isa.Barrier("exchange")


def check_sends(program: Program) -> None:
    expect(1 <= program.cards <= limits.CARDS, f"A program has 1 to {limits.CARDS:,} cards.")
    remote = {buffer.memory: buffer for buffer in program.outputs if buffer.remote}
    sent: Counter[str] = Counter()
    for kernel, repeats in kernels_in(program.body):
        for send in (own for own in kernel.exchanges if isinstance(own, isa.Send)):
            buffer = remote.get(send.out.memory)
            is_whole = buffer and send.out.size * send.out.dtype.itemsize == buffer.bytes
            expect(is_whole and not repeats, "A send fills a whole remote output, in no repeat.")
            sent[send.out.memory] += 1
    for memory, buffer in remote.items():
        if sent[memory] != 1:
            raise Error(
                f"Deadlock: the next stage waits for one send of {buffer.name!r}, "
                f"and there are {sent[memory]}."
            )


def check_exchanges(kernel: Kernel, cards: int) -> None:
    """Of a kernel of a program that so many cards run."""
    issued = [own for own in instructions_in(kernel.body) if isa.queue_of(own) == "exchange"]
    exchanges = kernel.exchanges
    if not issued:
        return
    if sum(isinstance(own, isa.Exchange) for own in issued) > len(exchanges):
        raise Error("Deadlock: an exchange is in a loop, which some card may leave sooner.")
    is_plain = exchanges and kernel.body == (_BARRIER, *exchanges)
    expect(
        is_plain and kernel.cores == 1 and not kernel.table,
        "A kernel that exchanges has one core, a barrier and its exchanges, and nothing else.",
    )
    for exchange in exchanges:
        try:
            _check_operands(exchange, cards)
        except Error as fault:
            raise with_instruction(fault, exchange) from None


def _check_operands(exchange: isa.Exchange, cards: int) -> None:
    out, source = exchange.out, exchange.source
    expect(out.dtype == source.dtype, "An exchange keeps the type.")
    expect(distinct_elements(out.shape, out.strides), "Its result has no byte twice.")
    for view in (out, source):
        limits.check_tensor("A view", view.shape, view.dtype.itemsize)
    if isinstance(exchange, isa.Send):
        expect(exchange.to >= cards, "A send goes to cards that come after the program's own.")
        expect(out.size == source.size, "The operands' sizes do not agree.")
        return
    expect(exchange.cards > 1 and exchange.spacing > 0, "A group is several cards.")
    span = exchange.cards * exchange.spacing
    if cards % span:
        raise Error(
            f"Deadlock: the last group waits for card {cards + -cards % span - 1}, "
            f"and only {cards} run this program."
        )
    expect(not exchange.reduces or out.dtype != BOOL, "It reduces numbers, not booleans.")
    part, rest = divmod(source.size, exchange.cards if exchange.scatters else 1)
    expected = part if exchange.reduces else part * exchange.cards
    expect(not rest and out.size == expected, "The operands' sizes do not agree.")


def footprint_of(trace: Trace, reached: Callable[[View, bool], View]) -> Footprint:
    """`reached` checks a view that is read or written, and gives all that it may touch."""
    footprint = []
    for site, exchange in trace.exchanges:
        accesses = []
        for view, writes in ((exchange.source, False), (exchange.out, True)):
            whole = reached(view, writes)
            accesses.append(Access(site, Region(view.memory, *whole.span), writes, True, whole))
        if conflict(*accesses):
            raise Error(f"The result overlaps its source: {spell_instruction(exchange)}")
        footprint += accesses
    return footprint
