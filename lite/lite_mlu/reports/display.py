"""Lets a notebook show a result as its page, although results know nothing of pages."""

from collections.abc import Callable
from typing import ClassVar


class ShownAsPage:
    render: ClassVar[Callable[[object], str]]  # the package sets it

    def _repr_html_(self) -> str:
        return ShownAsPage.render(self)
