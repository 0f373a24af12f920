"""Exports a model, and runs the result in PyTorch or in ONNX Runtime."""

import onnxruntime
import torch
from torch.export import Dim
from torch.utils import _pytree as pytree

import loopfuse

EXAMPLE = 7, 3  # steps and rows
OTHERS = [(13, 5), (3, 2)]


def free(time=0, batch=1, shortest=None):
    return {time: Dim("time", min=shortest)} | ({} if batch is None else {batch: Dim("batch")})


def exported(model, example, axes=None, **options):
    shapes = (free() if axes is None else axes,)
    return torch.export.export(
        loopfuse.compile(model), (example,), dynamic_shapes=shapes, **options
    )


def scans_in(program):
    return sum(node.target is torch.ops.higher_order.scan for node in program.graph.nodes)


def in_onnx_runtime(onnx_program):
    assert "Scan" in {node.op_type for node in onnx_program.model_proto.graph.node}
    session = onnxruntime.InferenceSession(onnx_program.model_proto.SerializeToString())

    def run(*tensors):
        feed = {i.name: x.numpy() for i, x in zip(session.get_inputs(), tensors, strict=True)}
        return [torch.from_numpy(result) for result in session.run(None, feed)]

    return run


def assert_like_eager(run, model, *inputs, tolerance=1e-12):
    """`model` is in float64."""
    with torch.no_grad():
        results = pytree.tree_leaves(run(*inputs))
        expected = pytree.tree_leaves(
            model(*(x.double() if x.is_floating_point() else x for x in inputs))
        )
    torch.testing.assert_close(
        results, expected, rtol=tolerance, atol=tolerance, check_dtype=tolerance < 1e-9
    )
