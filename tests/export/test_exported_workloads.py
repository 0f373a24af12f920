"""The benchmark's models in ONNX Runtime, at other lengths and batches than the example's."""

import copy

import pytest
import torch
from torch.export import Dim

import field_workloads as f
import loopfuse
import workloads as w
from exporting import EXAMPLE, OTHERS, assert_like_eager, exported, free, in_onnx_runtime
from oracle import mostly_large
from small_workloads import DENSE


def dense(width):
    return lambda steps, rows: torch.randn(steps, rows, width)


# The model, its input, and the input's free axes.
MODELS = {kind.__name__: (lambda kind=kind: kind(6), dense(6), free) for kind in DENSE} | {
    "CharElman": (
        lambda: w.CharElman(11, 6),
        lambda steps, rows: torch.randint(11, (rows, steps)),
        lambda: free(time=1, batch=0),
    ),
    "ConvLSTM": (
        lambda: w.ConvLSTM(2),
        lambda steps, rows: torch.randn(rows, steps, 2, 5, 6),
        lambda: free(time=1, batch=0),
    ),
    "ResonantFilter": (f.ResonantFilter, torch.randn, free),
    "Catchment": (
        lambda: f.Catchment(4),
        lambda steps, rows: torch.randn(steps, 4, 3),
        lambda: free(batch=None),
    ),
    # PyTorch wants three steps or more for `xs[1:]`.
    "ChainCRF": (lambda: f.ChainCRF(6), dense(6), lambda: free(shortest=3)),
    "HistoryAttention": (lambda: f.HistoryAttention(6), dense(6), lambda: free(shortest=3)),
    "AttentionDecoder": (lambda: f.AttentionDecoder(6), dense(6), free),
    "DeltaRule": (lambda: f.DeltaRule(8), dense(8), free),
    "BatchNormGRU": (lambda: f.BatchNormGRU(6), dense(6), free),
    "SparseCircuit": (lambda: f.SparseCircuit(6, 3), dense(6), free),
    "Wave": (lambda: f.Wave(8), torch.randn, free),
}


@pytest.mark.parametrize("name", mostly_large(MODELS, quick=["GRU"]))
def test_in_onnx_runtime(name):
    torch.manual_seed(0)
    make, inputs, axes = MODELS[name]
    model = make().eval()
    program = torch.onnx.export(
        loopfuse.compile(model), (inputs(*EXAMPLE),), dynamic_shapes=(axes(),), dynamo=True
    )
    runtime = in_onnx_runtime(program)
    for shape in OTHERS:
        assert_like_eager(runtime, copy.deepcopy(model).double(), inputs(*shape), tolerance=2e-5)


@pytest.mark.large
@pytest.mark.parametrize(
    "make", [lambda: f.Kalman(3, 6), lambda: f.LinearRecurrentUnit(6)], ids=["kalman", "complex"]
)
def test_those_with_operations_that_onnx_lacks(make):
    model = make().double()
    module = exported(model, dense(6)(*EXAMPLE).double()).module()
    assert_like_eager(module, model, dense(6)(13, 5).double())


class Streaming(w.LSTM):
    def forward(self, xs, h, c):
        outputs = []
        for x in xs:
            h, c = self.cell(x, h, c)
            outputs.append(h)
        return torch.stack(outputs), h, c


def test_a_final_state_is_fed_back_in():
    model, xs, batch = Streaming(6).eval(), torch.randn(12, 1, 6), Dim("batch")
    example = torch.randn(5, 2, 6), torch.randn(2, 6), torch.randn(2, 6)
    shapes = {0: Dim("time"), 1: batch}, {0: batch}, {0: batch}
    program = torch.export.export(loopfuse.compile(model), example, dynamic_shapes=shapes)
    runtime = in_onnx_runtime(torch.onnx.export(program))

    def in_pieces(xs, *state):
        outputs = []
        for piece in xs.split([1, 7, 1, 3]):
            output, *state = runtime(piece, *state)
            outputs.append(output)
        return torch.cat(outputs), *state

    start = torch.zeros(1, 6)
    assert_like_eager(in_pieces, copy.deepcopy(model).double(), xs, start, start, tolerance=2e-5)
