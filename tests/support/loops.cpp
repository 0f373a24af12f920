#include "loops.h"

namespace loopfuse::testing {

Loop recurrence(int64_t batch, int64_t width, const StepRule& step) {
  Loop loop;
  const Value x = loop.add_input(DType::Float32, {batch, width}, Level::Step);
  const Value first = loop.add_input(DType::Float32, {batch, width}, Level::Shared);
  const Value weight = loop.add_input(DType::Float32, {width, width}, Level::Shared);
  const Value next = step(x, loop.add_carry(first), weight);
  loop.carries[0].next = next.id();
  loop.outputs.push_back({next.id(), Level::Step});
  return loop;
}

Value elman_step(Value x, Value h, Value weight) { return tanh(x + matmul(h, weight)); }

Loop lstm(int64_t batch, int64_t width) {
  Loop loop;
  const auto shared = [&](const Shape& shape) {
    return loop.add_input(DType::Float32, shape, Level::Shared);
  };
  const Value x = loop.add_input(DType::Float32, {batch, width}, Level::Step);
  const Value first_h = shared({batch, width});
  const Value first_c = shared({batch, width});
  const Value input_weight = shared({4 * width, width});
  const Value state_weight = shared({4 * width, width});
  const Value bias = shared({4 * width});
  const Value h = loop.add_carry(first_h);
  const Value c = loop.add_carry(first_c);

  const Value from_input = matmul(x, transpose(input_weight)) + bias;
  const Value gates = from_input + matmul(h, transpose(state_weight));
  const auto gate = [&](int position) { return slice(gates, 1, position * width, width); };
  const Value next_c = sigmoid(gate(1)) * c + sigmoid(gate(0)) * tanh(gate(2));
  const Value next_h = sigmoid(gate(3)) * tanh(next_c);

  loop.carries[0].next = next_h.id();
  loop.carries[1].next = next_c.id();
  loop.outputs.push_back({next_h.id(), Level::Step});
  return loop;
}

PortSet every_input(const Loop& loop) { return PortSet(loop.inputs.size(), true); }
PortSet every_output(const Loop& loop) { return PortSet(loop.outputs.size(), true); }

std::vector<Node> nodes_with(const Loop& loop, Op op) {
  const NodeSet live = live_nodes(loop);
  std::vector<Node> found;
  for (Id id = 0; id < loop.graph.size(); ++id) {
    if (live[id] && loop.graph[id].op == op) {
      found.push_back(loop.graph[id]);
    }
  }
  return found;
}

}  // namespace loopfuse::testing
