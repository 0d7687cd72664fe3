"""The processor that routines are compiled for."""

import functools
import os
import platform
import subprocess
import sys
from typing import NamedTuple

import llvmlite.binding as llvm

from mlu_sim.errors import Error

# LLVM ends the process on a name that it does not know, so another process tries it first.
_TRIAL = """
import sys, llvmlite.binding as llvm
llvm.initialize_native_target()
llvm.initialize_native_asmprinter()
machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(sys.argv[1])
machine.emit_object(llvm.parse_assembly("define void @nothing() { ret void }"))
"""


class Processor(NamedTuple):
    name: str
    features: str  # as LLVM lists them: +avx2,-avx512f

    @property
    def has_wide_vectors(self) -> bool:
        return "+avx512f" in self.features

    @property
    def sums_in_registers(self) -> int:
        """How many float32 sums three quarters of its vector registers hold."""
        return 24 * 16 if self.has_wide_vectors else 12 * 8

    @property
    def byte_product_lanes(self) -> int:
        """To how many sums one instruction adds four products of bytes each. 0 without VNNI."""
        return 16 if "+avx512vnni" in self.features else 8 if "+avxvnni" in self.features else 0

    @property
    def multiplies_bfloat16(self) -> bool:
        """In pairs, and twice as fast as float32. Only AMD's are known to gain from that."""
        return "+avx512bf16" in self.features and self.name.startswith("znver")

    @property
    def can_pause(self) -> bool:
        """Whether it has x86's hint for a loop that waits."""
        return platform.machine() in ("x86_64", "AMD64")

    @property
    def converts_float16(self) -> bool:
        return "+f16c" in self.features or platform.machine() in ("arm64", "aarch64")


@functools.cache
def processor() -> Processor:
    """The host, or a plainer one that LITE_MLU_CPU names, such as `haswell`."""
    features = llvm.get_host_cpu_features()
    name = os.environ.get("LITE_MLU_CPU")
    if not name:
        return Processor(llvm.get_host_cpu_name(), features.flatten())
    trial = subprocess.run([sys.executable, "-c", _TRIAL, name], capture_output=True, check=False)
    if trial.returncode or b"not a recognized processor" in trial.stderr:
        raise Error(f"LITE_MLU_CPU is {name!r}, which LLVM does not know for this machine.")
    lacking = (f"-{feature}" for feature, present in features.items() if not present)
    return Processor(name, ",".join(lacking))
