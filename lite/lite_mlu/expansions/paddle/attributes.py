"""The attributes and inputs that say nothing about an inference result."""

import re
from typing import Any

_INERT = frozenset(
    " ".join(
        [
            # The program's bookkeeping.
            "op_role op_role_var op_namescope op_device op_callstack struct_name name",
            "stop_gradient persistable trainable inplace grad_inplace",
            # Where and by which library it runs.
            "place place_type force_cpu use_cudnn use_mkldnn use_onednn mkldnn_data_type",
            "onednn_data_type use_quantizer workspace_size_MB exhaustive_search use_addto",
            "__@kernel_type_attr@__ x_data_format y_data_format",
            # Training.
            "is_test momentum moving_rate window_size seed fix_seed",
            # Notes of quantization tools. The quantizers themselves are operators.
            "with_quant_attr skip_quant quantization_type quantize_weight_bits bit_length",
            "activation_bits weight_bits out_threshold enable_int8 support_int8",
            "input_scale output_scale weight_scale out_scale input_threshold",
        ]
    ).split()
)
# The same notes for one slot, such as Out0_threshold and X0_input_scale.
_SLOT_NOTE = re.compile(r"[A-Z][A-Za-z_]*\d*_(threshold|scale|input_scale)")
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    # oneDNN's int8 kernels, and what it fuses.
    **dict.fromkeys(("Scale_in", "Scale_in_eltwise", "Scale_out", "Scale_x", "Scale_y"), (1,)),
    **dict.fromkeys(("Scale_weights", "scale_y"), ([1],)),
    **dict.fromkeys(("scale_x", "scale_out", "head_number"), (1,)),
    **dict.fromkeys(("fuse_alpha", "fuse_beta"), (0,)),
    "fuse_brelu_threshold": (6,),
    "data_format": ("AnyLayout", "NCHW"),
}
TRAINING_SLOTS = frozenset(("InAccum", "InState", "Iter", "Seed", "MomentumTensor", "DropoutState"))


def is_inert(name: str, value: Any) -> bool:
    """Paddle adds features as attributes that are off by default, so those do no harm."""
    if value is False or value in ("", []):
        return True
    return name in _INERT or value in _NEUTRAL.get(name, ()) or bool(_SLOT_NOTE.fullmatch(name))
