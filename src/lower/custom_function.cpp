#include "lower/custom_function.h"

#include <algorithm>

#include "lower/composites.h"
#include "lower/own_gradient.h"

namespace loopfuse {

Values lower_cotangents(const Call& call, int position, const TensorStore& store, Graph& graph) {
  Values cotangents;
  for (const int tensor : call.results) {
    cotangents.push_back(build(graph, {.op = Op::Cotangent,
                                       .dtype = store.dtype(tensor),
                                       .shape = store.shape(tensor),
                                       .attributes = {position, count_of(cotangents)},
                                       .level = Level::Step}));
  }
  return cotangents;
}

Values lower_custom_function(const Arguments& call, const TensorStore& store) {
  const Values outputs = call.tensors("outputs");
  Values cotangents;
  for (const int tensor : call.tensor_ids("cotangents")) {
    cotangents.push_back(store.original(tensor));  // a backward may edit its gradient in place
  }
  const Values given_inputs = call.tensors("inputs");
  const Values given_gradients = call.tensors("gradients");
  expect(cotangents.size() == outputs.size() && given_gradients.size() == given_inputs.size(),
         "a custom function needs a cotangent per output and a gradient per input");
  if (!std::ranges::all_of(cotangents, [](Value x) { return static_cast<bool>(x); })) {
    throw Unsupported("a custom function returns a tensor that is empty or of an unusual dtype");
  }

  Values inputs;
  Values gradients;
  for (size_t i = 0; i < given_inputs.size(); ++i) {
    const Value input = given_inputs[i];
    if (input && given_gradients[i] && is_float(input.dtype())) {
      inputs.push_back(input);
      gradients.push_back(sum_to(cast(given_gradients[i], input.dtype()), input.shape()));
    }
  }
  return with_backward(outputs, cotangents, inputs, gradients);
}

}  // namespace loopfuse
