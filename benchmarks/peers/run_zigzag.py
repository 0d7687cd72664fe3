"""Time ZigZag on its own ResNet-18 and TPU-like chip. Prints its seconds as JSON."""

import json
import time
from pathlib import Path

import zigzag
from zigzag.api import get_hardware_performance_zigzag

inputs = Path(zigzag.__file__).with_name("inputs")
files = ("workload/resnet18.onnx", "hardware/tpu_like.yaml", "mapping/tpu_like.yaml")
start = time.perf_counter()
get_hardware_performance_zigzag(
    *(str(inputs / file) for file in files), loma_show_progress_bar=False
)
print(json.dumps({"seconds": time.perf_counter() - start}))
