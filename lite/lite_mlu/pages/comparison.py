"""The HTML page of a comparison."""

from lite_mlu.pages.charts import Line, Mark, Plot, Scale
from lite_mlu.pages.rendering import render, title_of
from lite_mlu.pages.wording import Origin, what_was_run
from lite_mlu.quantization.comparison import Comparison

_CHART_CEILING_DB = 100


def comparison_page(comparison: Comparison, origin: Origin | None = None) -> str:
    by_name = {layer.name: layer for layer in comparison.layers}
    layers = list(enumerate((by_name[name] for name in comparison.order), 1))
    marks = [
        Mark(i, layer.alone.sqnr_db, "dram", f"{layer.name}: {layer.alone.sqnr_db:.1f} dB")
        for i, layer in layers
        if layer.alone.sqnr_db < _CHART_CEILING_DB
    ]
    so_far = Line([(i, layer.so_far.sqnr_db) for i, layer in layers], "error so far")
    x = Scale("layers in running order", 0, len(layers) + 1, logarithmic=False)
    y = Scale("SQNR, dB (higher is better)", 0, _CHART_CEILING_DB, logarithmic=False)
    plot = Plot(x, y, marks, [so_far] if layers else [])
    data, chip = comparison.to_dict(), comparison.report.chip
    origin = origin or Origin()
    return render(
        "comparison.html",
        title_of(data, chip.name),
        what_was_run(data, chip, origin),
        data,
        comparison=comparison,
        plot=plot,
        is_random=origin.is_random,
    )
