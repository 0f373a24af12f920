"""The least speed-up that each workload should show, with two threads."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Floor:
    peer: str
    training: float
    inference: float

    def of(self, mode: str) -> float:
        return self.training if mode == "training" else self.inference


FLOORS = {
    "char_elman": Floor("builtin", 2, 2),
    "lstm_large": Floor("builtin", 1, 1),
    "lstm_medium": Floor("builtin", 1.5, 1.1),
    "lstm_stream": Floor("builtin", 3, 1.5),
    "sublstm": Floor("builtin", 1.5, 1.1),
    "layernorm_lstm": Floor("eager", 4, 4),
    "gru": Floor("builtin", 3, 2.5),
    "convlstm": Floor("eager", 1.5, 1.5),
    "rate_network": Floor("eager", 15, 15),
    "morris_lecar": Floor("eager", 100, 100),
    "recurrent_lif": Floor("eager", 8, 5),
    "selective_scan": Floor("eager", 8, 8),
}
