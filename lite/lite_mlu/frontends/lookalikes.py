"""Files that people take for a model that lite-mlu reads, and how to get one from them."""

from pathlib import Path

from mlu_sim.errors import Error

PADDLE_CHECKPOINT = (
    "is a training checkpoint, which has weights but no program. Export an inference model with "
    "paddle.jit.save or your toolkit's export_model.py."
)
_PYTORCH = (
    "is a PyTorch file, which only PyTorch can open. Load it there, and pass the module to "
    "lite_mlu.load with example_inputs=, or export it with torch.onnx.export."
)
_ADVICE = {
    **dict.fromkeys((".pdparams", ".pdopt", ".pdema", ".pdstates"), PADDLE_CHECKPOINT),
    **dict.fromkeys((".pt", ".pth"), _PYTORCH),
    ".safetensors": "holds weights and no graph. Name the folder that also has its config.json, "
    "or pass the module to lite_mlu.load with example_inputs=.",
    ".tflite": "is a TensorFlow Lite model. Convert it with "
    "`python -m tf2onnx.convert --tflite FILE --output model.onnx`.",
}


def refuse_lookalike(path: Path) -> None:
    if advice := _ADVICE.get(path.suffix.lower()):
        raise Error(f"{path} {advice}")
