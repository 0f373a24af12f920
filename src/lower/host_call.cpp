#include "lower/host_call.h"

#include <algorithm>

#include "lower/arguments.h"
#include "lower/composites.h"
#include "lower/own_gradient.h"

namespace loopfuse {
namespace {

/// Values of the recording's tensors, or of their gradients.
struct Tensors {
  void add(int64_t tensor, Value value) {
    positions.push_back(tensor);
    values.push_back(value);
  }

  [[nodiscard]] Tensors floats() const {
    Tensors chosen;
    for (size_t i = 0; i < values.size(); ++i) {
      if (is_float(values[i].dtype())) {
        chosen.add(positions[i], values[i]);
      }
    }
    return chosen;
  }

  Ints positions;
  Values values;
};

}  // namespace

Values lower_host_call(int position, const std::vector<int>& results, TensorStore& store,
                       Graph& graph) {
  Tensors arguments;
  for (const int tensor : operands_of(store.recording().calls[position])) {
    if (element_count(store.shape(tensor)) > 0) {
      arguments.add(tensor, store.read(tensor));
    }
  }
  const auto host_node = [&](int64_t result, const Tensors& gradients) {
    const auto tensor = static_cast<int>(result);
    const Ints header{position, result, count_of(arguments.values)};
    Node node{.op = Op::Host,
              .dtype = store.dtype(tensor),
              .shape = store.shape(tensor),
              .attributes = joined(joined(header, arguments.positions), gradients.positions)};
    for (const Values& part : {arguments.values, gradients.values}) {
      std::ranges::transform(part, std::back_inserter(node.operands), &Value::id);
    }
    return build(graph, std::move(node));
  };

  Tensors made;
  for (const int tensor : results) {
    const bool has_dtype = dtype_named(store.recording().tensors[tensor].dtype).has_value();
    if (has_dtype && element_count(store.shape(tensor)) > 0) {
      made.add(tensor, host_node(tensor, {}));
    }
  }
  const Tensors inputs = arguments.floats();
  const Tensors outputs = made.floats();
  const Values differentiable =
      with_gradients(outputs.values, inputs.values, [&](const Values& given) {
        Values gradients;
        for (const int64_t input : inputs.positions) {
          gradients.push_back(host_node(input, {outputs.positions, given}));
        }
        return gradients;
      });

  std::map<int64_t, Value> by_tensor;
  for (size_t i = 0; i < made.values.size(); ++i) {
    by_tensor[made.positions[i]] = made.values[i];
  }
  for (size_t i = 0; i < differentiable.size(); ++i) {
    by_tensor[outputs.positions[i]] = differentiable[i];
  }
  Values values;
  for (const int tensor : results) {
    values.push_back(by_tensor[tensor]);
  }
  return values;
}

}  // namespace loopfuse
