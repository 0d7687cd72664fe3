"""How many cards take part, and in which ways."""

from dataclasses import dataclass

from mlu_sim import limits
from mlu_sim.chip import Chip
from mlu_sim.errors import Error


@dataclass(frozen=True)
class Parallelism:
    tensor: int = 1  # the cards that share each layer
    stages: int = 1  # the groups of so many that share the layers out
    deals_experts: bool = False  # whole, to the cards of a stage

    @property
    def cards(self) -> int:
        return self.tensor * self.stages

    def __str__(self) -> str:
        ways = [f"{self.stages} stages"] * (self.stages > 1)
        ways += [f"{self.tensor} to a layer"] * (self.tensor > 1)
        ways += ["whole experts"] * (self.deals_experts and self.tensor > 1)
        return f"{self.cards} ({', '.join(ways)})" if ways else "1"

    def check(self, chip: Chip) -> None:
        if self.cards > limits.CARDS:
            raise Error(f"That takes {self.cards:,} cards, and the limit is {limits.CARDS:,}.")
        together = chip.interconnect.cards_per_server
        if 0 < together < self.cards and max(together, self.tensor) % min(together, self.tensor):
            raise Error(
                f"A server holds {together} cards, so stages of {self.tensor} would straddle two. "
                f"tensor_parallel can be a divisor or a multiple of {together}."
            )


ONE_CARD = Parallelism()
