"""Paddle-Lite's model optimizer. What it writes is a .lmlu file under the name of a .nb."""

from lite_mlu.frontends.archive import NAIVE_BUFFER
from lite_mlu.model import Model
from lite_mlu.paddlelite.config import CxxConfig
from lite_mlu.paddlelite.places import Place, PrecisionType, TargetType
from lite_mlu.support import supported
from mlu_sim.errors import Error


class Opt:
    def __init__(self) -> None:
        self._config = CxxConfig()
        self._out = ""
        self._quantizes = False
        self._quant_type = "QUANT_INT16"  # Paddle-Lite's default

    def set_model_dir(self, path: str) -> None:
        self._config.set_model_dir(path)

    def set_model_file(self, path: str) -> None:
        self._config.set_model_file(path)

    def set_param_file(self, path: str) -> None:
        self._config.set_param_file(path)

    def set_optimize_out(self, path: str) -> None:
        self._out = path

    def set_valid_places(self, places: str) -> None:
        """The model goes to the chip whatever they are."""

    def enable_fp16(self) -> None:
        self._config.set_valid_places([Place(TargetType.MLU, PrecisionType.FP16)])

    def set_model_type(self, kind: str) -> None:
        if kind != "naive_buffer":
            raise Error(f"lite-mlu writes only the model type 'naive_buffer', not {kind!r}.")

    def set_quant_model(self, quantizes: bool) -> None:
        self._quantizes = quantizes

    def set_quant_type(self, kind: str) -> None:
        self._quant_type = kind

    def set_sparse_model(self, is_sparse: bool) -> None:
        """It changes only how Paddle-Lite stores zeros."""

    def set_sparse_threshold(self, share: float) -> None:
        """It changes only how Paddle-Lite stores zeros."""

    def record_model_info(self, records: bool) -> None:
        """lite-mlu has no library to tailor to a model."""

    def set_passes_internal(self, passes: list[str]) -> None:
        self._config.set_passes_internal(passes)

    def run(self) -> None:
        if not self._out:
            raise Error("Name the file to write with set_optimize_out.")
        self._loaded().save(f"{self._out}{NAIVE_BUFFER}")

    def run_optimize(
        self,
        model_dir: str,
        model_path: str,
        param_path: str,
        model_type: str,
        valid_places: str,
        optimized_model_name: str,
    ) -> None:
        self.set_model_dir(model_dir)
        self.set_model_file(model_path)
        self.set_param_file(param_path)
        self.set_model_type(model_type)
        self.set_optimize_out(optimized_model_name)
        self.run()

    def check_if_model_supported(self) -> None:
        """The error names the operators that are not."""
        self._config.load()
        print("lite-mlu supports this model.")

    def print_supported_ops(self) -> None:
        groups = (own for own in supported() if own.family.startswith("Paddle"))
        print(*sorted(name for group in groups for name in group.types), sep="\n")

    print_all_ops = print_supported_ops

    def _loaded(self) -> Model:
        model = self._config.load()
        if self._quantizes and self._quant_type != "QUANT_INT8":
            raise Error(
                f"lite-mlu has no weights in {self._quant_type}: call set_quant_type('QUANT_INT8')."
            )
        return model.with_options(weights="int8") if self._quantizes else model
