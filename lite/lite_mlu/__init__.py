"""Compile ONNX and Paddle models for an MLU-like accelerator; simulate values and cycles."""

import importlib
from typing import TYPE_CHECKING, Any

from lite_mlu.reports.display import ShownAsPage
from mlu_sim import Error

if TYPE_CHECKING:
    from lite_mlu.data.images import ImageFormat
    from lite_mlu.explaining.difference import diff
    from lite_mlu.explaining.explanation import explain
    from lite_mlu.fitting.fit import fit
    from lite_mlu.language.generation.estimate import estimate_generation, estimate_step
    from lite_mlu.language.generation.greedy import generate
    from lite_mlu.language.registry import family
    from lite_mlu.language.serving.requests import requests_at
    from lite_mlu.language.serving.serve import serve
    from lite_mlu.loading import load
    from lite_mlu.model import Model, Result
    from lite_mlu.network.options import ImageInput
    from lite_mlu.quantization.accuracy import accuracy
    from lite_mlu.quantization.comparison import compare
    from lite_mlu.quantization.widening import widen
    from lite_mlu.reports.report import Report
    from lite_mlu.sweeping.runner import sweep
    from lite_mlu.sweeping.search import search
    from lite_mlu.sweeping.workloads import Workload
    from mlu_bridges.passes import graph_pass
    from mlu_bridges.registry import bridge

__all__ = [
    "Error",
    "ImageFormat",
    "ImageInput",
    "Model",
    "Report",
    "Result",
    "Workload",
    "accuracy",
    "bridge",
    "compare",
    "diff",
    "estimate_generation",
    "estimate_step",
    "explain",
    "family",
    "fit",
    "generate",
    "graph_pass",
    "load",
    "requests_at",
    "search",
    "serve",
    "sweep",
    "widen",
]

# Imported on first use, so that `lite-mlu --help` starts at once.
_HOMES = {
    "accuracy": "lite_mlu.quantization.accuracy",
    "bridge": "mlu_bridges.registry",
    "estimate_generation": "lite_mlu.language.generation.estimate",
    "estimate_step": "lite_mlu.language.generation.estimate",
    "family": "lite_mlu.language.registry",
    "fit": "lite_mlu.fitting.fit",
    "generate": "lite_mlu.language.generation.greedy",
    "requests_at": "lite_mlu.language.serving.requests",
    "serve": "lite_mlu.language.serving.serve",
    "load": "lite_mlu.loading",
    "compare": "lite_mlu.quantization.comparison",
    "widen": "lite_mlu.quantization.widening",
    "sweep": "lite_mlu.sweeping.runner",
    "search": "lite_mlu.sweeping.search",
    "Workload": "lite_mlu.sweeping.workloads",
    "diff": "lite_mlu.explaining.difference",
    "explain": "lite_mlu.explaining.explanation",
    "graph_pass": "mlu_bridges.passes",
    "Model": "lite_mlu.model",
    "Result": "lite_mlu.model",
    "ImageFormat": "lite_mlu.data.images",
    "ImageInput": "lite_mlu.network.options",
    "Report": "lite_mlu.reports.report",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def _framed_page(result: object) -> str:
    from lite_mlu.pages.notebook import framed_page

    return framed_page(result)


ShownAsPage.render = _framed_page
