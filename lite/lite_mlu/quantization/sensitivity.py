"""Finds the few roundings that cost most of the output's accuracy, and spares them.

Roundings are tried in groups, and the worst group is halved for as long as the trials last. Their
number follows the data and not the model's depth, so the whole cost is linear in that.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from lite_mlu.network.options import Calibration
from lite_mlu.planning.precision.rounding import RESULT
from lite_mlu.quantization.judge import Judge
from lite_mlu.quantization.replay import in_steps

_GOOD_ERROR = 0.04  # relative L2, of the worst output
# Of the MACs; at other shapes they will differ a little. The second has to earn its place.
_WIDE_SHARE, _WIDER_SHARE = 0.098, 0.19
_EARNED = 0.7  # of the error with the first
_WORTH_A_PASS = 0.9  # of the error without scales for each token, which take a pass over the rows
_NOTABLE_SHARE = 0.005  # of the squared error
_TRIALS_A_PIECE = 20
_FEWEST_TRIALS = 20
_MACS_IN_ALL_TRIALS = 1.2e11  # beyond the fewest


class _Rounding(NamedTuple):
    layer: str
    is_result: bool


class _Group(NamedTuple):
    members: Sequence[_Rounding]
    loss: float  # the squared error if only these are rounded

    @property
    def layers(self) -> list[str]:
        return [own.layer for own in self.members]


def spared(judge: Judge, table: Calibration, uneven: Sequence[str]) -> Calibration:
    """If the error is large, some products get wider and some results are not stored narrow.

    The `uneven` products, whose rows differ in size, may get a scale for each.
    """
    errors = judge.of_each(table)
    if sum(own**2 for own in errors) <= len(errors) * _GOOD_ERROR**2:
        return table
    worst = [errors.index(max(errors))]
    wanted = _MACS_IN_ALL_TRIALS / max(judge.macs.total(), 1)
    trials = max(int(min(_TRIALS_A_PIECE * len(errors), wanted)), _FEWEST_TRIALS)
    by_tokens = table._replace(token_layers=tuple(uneven))
    groups = _searched(_kinds(table), lambda only: judge(by_tokens, worst, only), trials)
    of_products = [group for group in groups if not group.members[0].is_result]
    notable = _NOTABLE_SHARE * max(sum(group.loss for group in of_products), _GOOD_ERROR**2)
    costly = [group for group in groups if group.loss > notable]
    unstored = {own.layer for group in costly for own in group.members if own.is_result}
    kept = (own for own in table.scales if own.operand != RESULT or own.layer not in unstored)
    by_tokens = by_tokens._replace(scales=tuple(kept))
    best, wider = (
        _widened(by_tokens, [own for own in costly if own in of_products], judge.macs, share)
        for share in (_WIDE_SHARE, _WIDER_SHARE)
    )
    error = judge(best, worst)
    if (
        error > 2 * _GOOD_ERROR
        and wider != best
        and (less := judge(wider, worst)) < _EARNED * error
    ):
        best, error = wider, less
    fixed = best._replace(token_layers=())
    return best if best != fixed and error < _WORTH_A_PASS * judge(fixed, worst) else fixed


def _kinds(table: Calibration) -> list[list[_Rounding]]:
    """Products of two activations, the other products, and results. Each is in order."""
    unweighted = {own.layer for own in table.scales if own.operand.startswith("w")}
    every = dict.fromkeys(_Rounding(own.layer, own.operand == RESULT) for own in table.scales)
    products = [own for own in every if not own.is_result]
    kinds = [
        [own for own in products if own.layer in unweighted],
        [own for own in products if own.layer not in unweighted],
        [own for own in every if own.is_result],
    ]
    return list(filter(None, kinds))


def _searched(
    kinds: Sequence[Sequence[_Rounding]],
    error_of: Callable[[Sequence[_Rounding]], float],
    trials: int,
) -> list[_Group]:
    def tried(members: Sequence[_Rounding]) -> _Group:
        return _Group(members, min(error_of(members), 1) ** 2)

    every = [own for kind in kinds for own in kind]
    if len(every) <= trials:
        return [tried([own]) for own in in_steps(every, "Trying roundings")]
    groups = list(map(tried, kinds))
    for _ in in_steps(range((trials - len(kinds)) // 2), "Trying roundings"):
        group = max(groups, key=lambda own: own.loss * (len(own.members) - 1) ** 0.5)
        if half := len(group.members) // 2:
            groups.remove(group)
            groups += tried(group.members[:half]), tried(group.members[half:])
    return groups


def _widened(
    table: Calibration, groups: Sequence[_Group], macs: Mapping[str, int], share: float
) -> Calibration:
    def cost(group: _Group) -> int:
        return sum(macs[layer] for layer in group.layers)

    budget = share * sum(macs.values())
    wide: list[str] = []
    for group in sorted(groups, key=lambda group: cost(group) / group.loss):
        if cost(group) <= budget:
            wide += group.layers
            budget -= cost(group)
    by_tokens = tuple(layer for layer in table.token_layers if layer not in wide)
    return table._replace(wide_layers=tuple(wide), token_layers=by_tokens)
