"""What users stored with a release. stored/format1.pt was written by c3106bc, and never changes."""

from pathlib import Path

import pytest
import torch

import loopfuse
from loopfuse import events
from oracle import assert_same


@pytest.fixture(scope="module")
def stored():
    return torch.load(Path(__file__).parent / "stored" / "format1.pt", weights_only=False)


@pytest.mark.parametrize(
    ("name", "options"),
    [("plain", (True, "auto")), ("low", (False, "low")), ("rebuilt", (True, "auto"))],
)
def test_a_model_loads_and_fuses(stored, name, options):
    model, xs = stored["models"][name], stored["xs"]
    before = loopfuse.stats().fused_steps
    assert_same(model(xs).detach(), stored["outputs"][name])
    assert loopfuse.stats().fused_steps == before + len(xs)
    assert model.__reduce_ex__(2)[1][-2:] == options


def test_neurons_load_and_behave_as_they_did(stored):
    assert len(stored["neurons"]) == 6
    for name, neuron in stored["neurons"].items():
        with torch.no_grad():
            run = events.simulate(
                neuron, stored["inputs"], stored["weight"], None, t_end=20, sample_at=[2.0, 9.0]
            )
        torch.testing.assert_close(dict(run.samples), stored["samples"][name])
