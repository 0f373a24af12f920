"""The workloads of other fields, at small sizes, against eager."""

import pytest

import field_workloads as fields
from oracle import randn
from step_cases import assert_native


@pytest.mark.parametrize(
    ("model", "shape"),
    [
        (fields.Kalman(5, 3), (12, 4, 3)),
        (fields.LinearRecurrentUnit(20), (12, 3, 20)),
        (fields.BatchNormGRU(10), (12, 5, 10)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_fuses_with_no_host_call(model, shape):
    assert_native(model.double(), randn(*shape), eager_steps=0)


@pytest.mark.parametrize(
    "model", [fields.HistoryAttention(8), fields.PackedLSTM(8)], ids=lambda m: type(m).__name__
)
def test_sizes_that_change_with_the_step_fuse_with_no_host_call(model):
    assert_native(model.double(), randn(24, 5, 8), eager_steps=3)
