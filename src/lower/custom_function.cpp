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
  // A rule may edit what it is given in place.
  const auto placeholders = [&](Arguments::Name name) {
    Values values;
    for (const int tensor : call.has(name) ? call.tensor_ids(name) : std::vector<int>{}) {
      values.push_back(store.original(tensor));
    }
    return values;
  };
  const Values outputs = call.tensors("outputs");
  const Values inputs = call.tensors("inputs");
  const Values gradients = call.tensors("gradients");
  const Values input_tangents = placeholders("input_tangents");
  CustomRules rules{.inputs = {}, .cotangents = placeholders("cotangents"), .gradients = {}};
  expect(rules.cotangents.size() == outputs.size() && gradients.size() == inputs.size(),
         "a custom function needs a cotangent per output and a gradient per input");
  if (!std::ranges::all_of(rules.cotangents, [](Value x) { return static_cast<bool>(x); })) {
    throw Unsupported("a custom function returns a tensor that is empty or of an unusual dtype");
  }
  rules.validity = call.flag("is_differentiable") ? Validity::AnyOrder : Validity::FirstOrder;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (const Value input = inputs[i]; input && gradients[i] && is_float(input.dtype())) {
      rules.inputs.push_back(input);
      rules.gradients.push_back(sum_to(cast(gradients[i], input.dtype()), input.shape()));
      if (!input_tangents.empty()) {
        rules.input_tangents.push_back(input_tangents[i]);
      }
    }
  }
  if (!input_tangents.empty()) {
    rules.tangents = call.tensors("tangents");
  }
  return with_rules(outputs, rules);
}

}  // namespace loopfuse
