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
    "resonant_filter": Floor("eager", 500, 400),
    "catchment": Floor("eager", 150, 60),
    "kalman": Floor("eager", 30, 20),
    "chain_crf": Floor("eager", 10, 12),
    "attention_decoder": Floor("eager", 5, 6),
    "history_attention": Floor("eager", 8, 6),
    "complex_lru": Floor("eager", 15, 15),
    "delta_rule": Floor("eager", 8, 5.5),
    "batchnorm_gru": Floor("eager", 2.5, 3),
    "packed_lstm": Floor("builtin", 4, 2.5),
    "sparse_circuit": Floor("eager", 6, 6),
    "wave": Floor("eager", 10, 10),
}
