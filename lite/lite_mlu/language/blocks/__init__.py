"""The parts of which families put a decoder together. Their names are those of the checkpoints."""

from lite_mlu.language.blocks.attention import Attention
from lite_mlu.language.blocks.common import Activation, Block, Context, Norm
from lite_mlu.language.blocks.delta_net import GatedDeltaNet
from lite_mlu.language.blocks.experts import Groups, Mixture, Router
from lite_mlu.language.blocks.latent import LatentAttention
from lite_mlu.language.blocks.mlp import Clamp, GatedMlp, Mlp
from lite_mlu.language.blocks.model import CausalModel, Layer, LayerNames, ModelNames

__all__ = [
    "Activation",
    "Attention",
    "Block",
    "CausalModel",
    "Clamp",
    "Context",
    "GatedDeltaNet",
    "GatedMlp",
    "Groups",
    "LatentAttention",
    "Layer",
    "LayerNames",
    "Mixture",
    "Mlp",
    "ModelNames",
    "Norm",
    "Router",
]
