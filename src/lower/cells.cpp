// PyTorch's built-in recurrent cells, which arrive whole from C++ and from a GPU.

#include "lower/composites.h"
#include "lower/rules.h"

namespace loopfuse {
namespace {

Value from_input(const Arguments& c) { return linear(c["input"], c["w_ih"], c["b_ih"]); }
Value from_state(const Arguments& c, Value h) { return linear(h, c["w_hh"], c["b_hh"]); }
Value fused_input(const Arguments& c) { return plus(c["input_gates"], c["input_bias"]); }
Value fused_state(const Arguments& c) { return plus(c["hidden_gates"], c["hidden_bias"]); }

Value gate(Value gates, int position, int64_t width) {
  return slice(gates, gates.rank() - 1, position * width, width);
}

Values lstm(Value gates, Value cell) {
  const int64_t width = cell.size(-1);
  const Value input = sigmoid(gate(gates, 0, width));
  const Value forget = sigmoid(gate(gates, 1, width));
  const Value candidate = tanh(gate(gates, 2, width));
  const Value output = sigmoid(gate(gates, 3, width));
  const Value next = forget * cell + input * candidate;
  return {output * tanh(next), next};
}

Values lstm_cell(const Arguments& c) {
  const Values state = c.tensors("hx");
  return lstm(from_input(c) + from_state(c, state.at(0)), state.at(1));
}

Value gru(Value input_gates, Value state_gates, Value h) {
  const int64_t width = h.size(-1);
  const Value reset = sigmoid(gate(input_gates, 0, width) + gate(state_gates, 0, width));
  const Value update = sigmoid(gate(input_gates, 1, width) + gate(state_gates, 1, width));
  const Value candidate = tanh(gate(input_gates, 2, width) + reset * gate(state_gates, 2, width));
  return (h - candidate) * update + candidate;
}

}  // namespace

Rules cell_rules() {
  using C = const Arguments&;
  return {
      {"rnn_tanh_cell", [](C c) { return tanh(from_input(c) + from_state(c, c["hx"])); }},
      {"rnn_relu_cell", [](C c) { return relu(from_input(c) + from_state(c, c["hx"])); }},
      {"lstm_cell", lstm_cell},
      {"gru_cell", [](C c) { return gru(from_input(c), from_state(c, c["hx"]), c["hx"]); }},
      {"_thnn_fused_lstm_cell", [](C c) { return lstm(fused_input(c) + fused_state(c), c["cx"]); }},
      {"_thnn_fused_gru_cell", [](C c) { return gru(fused_input(c), fused_state(c), c["hx"]); }},
  };
}

}  // namespace loopfuse
