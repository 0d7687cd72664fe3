"""Time SCALE-Sim on one GEMM: run_scalesim.py M N K. Prints its seconds and cycles as JSON."""

import configparser
import csv
import json
import sys
import time
from pathlib import Path

from scalesim.scale_sim import scalesim

OPERANDS = ("Ifmap", "Filter", "Ofmap")
BANKS = {"CustomLayout": False, "SRAMBankBandwidth": 10, "SRAMBankNum": 10, "SRAMBankPort": 2}
SETTINGS = {
    "general": {"run_name": "run"},
    "run_presets": {"InterfaceBandwidth": "CALC", "UseRamulatorTrace": False},
    "architecture_presets": {
        **{"ArrayHeight": 32, "ArrayWidth": 32, "Dataflow": "ws"},
        **{f"{name}SramSzkB": 1024 for name in OPERANDS},
        **{f"{name}Offset": 10_000_000 * i for i, name in enumerate(OPERANDS)},
        **{"ReadRequestBuffer": 32, "WriteRequestBuffer": 32},
    },
    "layout": {name + key: value for name in OPERANDS[:2] for key, value in BANKS.items()},
    "sparsity": {"SparsitySupport": False},
}

config = configparser.ConfigParser()
config.read_dict(SETTINGS)
with Path("array.cfg").open("w") as file:
    config.write(file)
Path("gemm.csv").write_text(f"Layer,M,N,K,\ngemm,{','.join(sys.argv[1:4])},\n")
Path("layout.csv").write_text("Layer,\n")
start = time.perf_counter()
scalesim(True, False, "array.cfg", "gemm.csv", "layout.csv", input_type_gemm=True).run_scale(".")
seconds = time.perf_counter() - start
(row,) = csv.DictReader(
    Path("run/COMPUTE_REPORT.csv").read_text().splitlines(), skipinitialspace=True
)
print(json.dumps({"seconds": seconds, "cycles": int(row["Total Cycles"])}))
