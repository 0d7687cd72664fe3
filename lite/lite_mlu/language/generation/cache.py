"""A cache that stays on the card, under a program that never changes.

Each step sees a window of the same length, which ends with its own token, and moves on by one.
Tokens are the outermost axis, so a window is one stretch of memory. The mask hides what is still
empty.
"""

from collections.abc import Mapping

import numpy as np

from lite_mlu.network.decoder import TOKEN_AXIS, Decoder
from lite_mlu.planning.plan import Plan
from mlu_sim.dtypes import Array


class WindowedCache:
    def __init__(
        self, decoder: Decoder, plan: Plan, presents: Mapping[str, Array], context: int
    ) -> None:
        """`presents` are the prompt's."""
        self.plan = plan
        self._names = decoder.cache
        self._context = context
        self._start = 0
        self._kept = {own.name for b in plan.builds for own in b.program.outputs if own.kept}
        self._rows: dict[str, Array] = {}
        for name in self._names.values():
            prompt = np.moveaxis(presents[name], TOKEN_AXIS, 0)
            empty = context - 1 - len(prompt)
            self._rows[name] = np.zeros((context + empty, *prompt.shape[1:]), prompt.dtype)
            self._rows[name][empty : context - 1] = prompt

    def feeds(self) -> dict[str, Array]:
        feeds = {}
        for past, present in self._names.items():
            window = self._rows[present][self._start :][: self._context]
            feeds[past] = np.moveaxis(window[:-1], 0, TOKEN_AXIS)
            if present in self._kept:
                feeds[present] = window
        return feeds

    def advance(self, outputs: Mapping[str, Array]) -> None:
        """An entry that the program could not keep in place is copied in by the host."""
        for name in self._rows.keys() - self._kept:
            self._rows[name][self._start + self._context - 1] = outputs[name][:, :, -1]
        self._start += 1

    def newest(self) -> dict[str, Array]:
        """What the last step added, as [batch, head, 1, width]."""
        last = self._start + self._context - 2
        return {name: np.expand_dims(rows[last], TOKEN_AXIS) for name, rows in self._rows.items()}
