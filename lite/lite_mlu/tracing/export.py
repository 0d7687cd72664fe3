"""A PyTorch module or program as an ONNX model, through PyTorch's own exporter."""

import contextlib
import logging
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np
import onnx

from lite_mlu.frontends.onnx_format import note_sizes, with_weights
from lite_mlu.network import Network, distinct
from lite_mlu.tracing.needs import ADVICE, imported
from lite_mlu.tracing.sizes import traced_sizes
from mlu_bridges.graph.constants import Constant
from mlu_sim.dtypes import Array, Shape
from mlu_sim.errors import Error
from mlu_sim.files import reading

PROGRAM_SUFFIX = ".pt2"
_FOLDED_ELEMENTS = 1024  # the exporter's optimizer gets to see no larger weights


class Export(NamedTuple):
    proto: onnx.ModelProto  # the weights that are listed here are among its inputs
    weights: Mapping[str, Array | None]  # None for one on the meta device
    shapes: Mapping[str, Shape]  # of the examples

    def network(self, source: str = "the model") -> Network:
        known = {
            name: Constant.stored(own) for name, own in self.weights.items() if own is not None
        }
        network = with_weights(self.proto, dict.fromkeys(self.weights) | known, source)
        network = replace(network, example_shapes=self.shapes)
        return network if network.has_weights else replace(network, files=_refuse_to_save)


def _refuse_to_save() -> NoReturn:
    raise Error("A module on the meta device has no weights, so it cannot be saved or swept.")


def export_module(module: Any, examples: object, dynamic_shapes: object = None) -> Export:
    """As it behaves after eval(), and without a cache. The module is left as it was."""
    torch = imported("torch")
    if examples is None:
        raise Error("A PyTorch module needs example_inputs=, from which its graph is traced.")
    named = _copied(examples) if isinstance(examples, Mapping) else {}
    listed = () if named else examples if isinstance(examples, tuple | list) else (examples,)
    listed = _copied(tuple(listed))

    def traced(shapes: object) -> Any:
        # Otherwise an example's size of 1 would be taken for a constant.
        with imported("torch.fx.experimental._config").patch(backed_size_oblivious=True):
            return torch.export.export(module, listed, named, dynamic_shapes=shapes, strict=False)

    with _exporting(), _for_inference(module):
        if dynamic_shapes is not None:
            return _as_onnx(traced(dynamic_shapes or None))
        with contextlib.suppress(Exception):  # its code may work on plain integers alone
            return _as_onnx(traced(_all_free(listed, named)))
        return _as_onnx(traced(None))


def export_program(program: Any) -> Export:
    with _exporting():
        return _as_onnx(program)


def read_program(path: Path) -> Network:
    try:
        torch = imported("torch")
    except Error as fault:
        raise Error(f"{path} is a program of PyTorch. {fault}") from None
    damage = RuntimeError, AssertionError, zipfile.BadZipFile
    with reading(path, "a program of PyTorch", *damage), path.open("rb") as file, _quietly():
        program = torch.export.load(file)
    return export_program(program).network(str(path))


def _copied(value: Any) -> Any:
    """The exporter would take a tensor that it meets twice for one input."""
    torch = imported("torch")
    if isinstance(value, Mapping):
        return {key: _copied(own) for key, own in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_copied, value))
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    return torch.tensor(value) if isinstance(value, np.ndarray) else value


def _all_free(listed: tuple[Any, ...], named: Mapping[str, Any]) -> Any:
    """The tracer then fixes each axis that the module's code does."""
    torch = imported("torch")
    shapes = torch.export.ShapesCollection()
    for leaf in imported("torch.utils._pytree").tree_leaves((listed, named)):
        if isinstance(leaf, torch.Tensor):
            shapes[leaf] = dict.fromkeys(range(leaf.ndim), torch.export.Dim.AUTO)
    return shapes


@contextlib.contextmanager
def _for_inference(module: Any) -> Iterator[None]:
    modes = {part: part.training for part in module.modules()}
    configs = (getattr(part, "config", None) for part in modes)
    caching = [config for config in configs if getattr(config, "use_cache", False) is True]
    module.eval()
    for config in caching:
        config.use_cache = False  # type: ignore[union-attr]
    try:
        with imported("torch").no_grad():
            yield
    finally:
        for config in caching:
            config.use_cache = True  # type: ignore[union-attr]
        for part, training in modes.items():
            part.training = training


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """PyTorch warns of its own insides, which the user cannot act on."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


@contextlib.contextmanager
def _exporting() -> Iterator[None]:
    try:
        with _quietly():
            yield
    except ImportError as fault:
        raise Error(f"PyTorch's exporter needs {fault.name}: {ADVICE}") from fault
    except Error:
        raise
    except Exception as fault:  # the module's own code runs, and may raise anything
        raise Error(f"PyTorch could not export the module: {fault.__cause__ or fault}") from fault


def _as_onnx(program: Any) -> Export:
    sizes = traced_sizes(program)
    exported = imported("torch").onnx.export(
        program, output_names=_output_names(program), dynamo=True, optimize=False, verbose=False
    )
    weights = _take_weights(exported.model.graph)
    exported.optimize()
    proto: onnx.ModelProto = exported.model_proto
    for info in proto.graph.input:
        note_sizes(info, sizes.get(info.name, {}))
    examples = {node.name: node.meta.get("val") for node in program.graph.nodes}
    shapes = {
        name: tuple(own if isinstance(own, int) else own.node.hint for own in examples[name].shape)
        for name in sizes
    }
    return Export(proto, weights, shapes if all(map(all, shapes.values())) else {})


def _output_names(program: Any) -> list[str] | None:
    """The keys or fields under which the module returns them, if it has any."""
    trees = imported("torch.utils._pytree")
    spec = program.call_spec.out_spec
    leaves, _ = trees.tree_flatten_with_path(trees.tree_unflatten(range(spec.num_leaves), spec))
    kept = program.graph_signature.user_outputs
    paths = [path for (path, _), own in zip(leaves, kept, strict=True) if own is not None]
    if all(isinstance(step, trees.SequenceKey) for path in paths for step in path):
        return None
    names = [".".join(str(step).strip("[].'") for step in path) for path in paths]
    inputs = list(program.graph_signature.user_inputs)
    return list(distinct([*map(str, inputs), *names]))[len(inputs) :]


def _take_weights(graph: Any) -> dict[str, Array | None]:
    """Makes inputs of them, since a protobuf holds only 2 GB and a meta tensor has no values."""
    weights: dict[str, Array | None] = {}
    for name, value in list(graph.initializers.items()):
        tensor = value.const_value
        is_meta = getattr(tensor.raw, "is_meta", False)
        if is_meta or tensor.size > _FOLDED_ELEMENTS:
            weights[name] = None if is_meta else tensor.numpy().copy()
            del graph.initializers[name]
            value.const_value = None
            graph.inputs.append(value)
    return weights
