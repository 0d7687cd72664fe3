"""The page of any result, in a frame that a notebook can show."""

from collections.abc import Callable
from typing import Any

from lite_mlu.explaining.difference import Difference
from lite_mlu.language.generation.estimate import GenerationReport
from lite_mlu.language.serving.results import Serving
from lite_mlu.pages.comparison import comparison_page
from lite_mlu.pages.difference import difference_page
from lite_mlu.pages.generation import generation_page
from lite_mlu.pages.rendering import framed, report_page
from lite_mlu.pages.serving import serving_page
from lite_mlu.pages.sweep import sweep_page
from lite_mlu.quantization.comparison import Comparison
from lite_mlu.reports.report import Report
from lite_mlu.sweeping.runner import Sweep
from lite_mlu.sweeping.search import Search

_PAGES: dict[type, Callable[[Any], str]] = {
    Comparison: comparison_page,
    Difference: difference_page,
    GenerationReport: generation_page,
    Report: report_page,
    Search: sweep_page,
    Serving: serving_page,
    Sweep: sweep_page,
}


def framed_page(result: object) -> str:
    return framed(_PAGES[type(result)](result))
