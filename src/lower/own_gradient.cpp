#include "lower/own_gradient.h"

#include <algorithm>

#include "ir/loop.h"

namespace loopfuse {

Values with_backward(Values outputs, const Values& cotangents, const Values& inputs,
                     const Values& gradients) {
  for (int i = 0; i < count_of(outputs); ++i) {
    Value& output = outputs[i];
    if (!is_float(output.dtype())) {
      continue;
    }
    Node node{.op = Op::Custom,
              .operands = {output.id()},
              .dtype = output.dtype(),
              .shape = output.shape(),
              .attributes = {count_of(inputs), count_of(cotangents), i}};
    for (const Values& part : {inputs, cotangents, gradients}) {
      std::ranges::transform(part, std::back_inserter(node.operands), &Value::id);
    }
    output = inputs.empty() ? detach(output) : build(output.graph(), std::move(node));
  }
  return outputs;
}

Values with_gradients(const Values& outputs, const Values& inputs,
                      const std::function<Values(const Values&)>& rule) {
  Values cotangents;
  for (const Value& output : outputs) {
    Graph& graph = output.graph();
    // A linear rule may take the sum of all steps' gradients, so it runs as rarely as the output.
    cotangents.push_back(build(graph, {.op = Op::Cotangent,
                                       .dtype = output.dtype(),
                                       .shape = output.shape(),
                                       .attributes = {kOfOwnRule, graph.size()},
                                       .level = output.level()}));
  }
  return with_backward(outputs, cotangents, inputs, rule(cotangents));
}

Value with_gradient(Value output, const Values& inputs, const std::function<Values(Value)>& rule) {
  return with_gradients({output}, inputs, [&](const Values& given) { return rule(given[0]); })[0];
}

Value with_slope(Value output, Value x, Value slope) {
  return with_gradient(output, {x}, [&](Value gradient) { return Values{gradient * slope}; });
}

}  // namespace loopfuse
