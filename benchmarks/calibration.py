"""The int8 output error that each calibration method leaves, on data that it has not seen.

uv run python benchmarks/calibration.py MODEL CALIBRATION.npz TEST.npz
"""

import sys
from pathlib import Path

import lite_mlu
from lite_mlu.data.files import read_feeds
from lite_mlu.quantization.comparison import distance
from lite_mlu.quantization.histogram import METHODS

path, calibration, test = map(Path, sys.argv[1:])
exact = lite_mlu.load(path)
feeds = read_feeds(test, exact.inputs)
wanted = exact.run(feeds).outputs
for method in METHODS:
    model = lite_mlu.load(
        path, precision="int8", calibration=calibration, calibration_method=method
    )
    outputs = model.run(feeds).outputs
    print(f"{method:10} {max(distance(outputs[n], wanted[n]).relative_error for n in wanted):.2%}")
