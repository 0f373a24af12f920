#include "lower/own_gradient.h"

#include <algorithm>

namespace loopfuse {

Values with_rules(Values outputs, const CustomRules& rules) {
  for (int i = 0; i < count_of(outputs); ++i) {
    Value& output = outputs[i];
    if (!is_float(output.dtype())) {
      continue;
    }
    Node node{.op = Op::Custom,
              .operands = {output.id()},
              .dtype = output.dtype(),
              .shape = output.shape(),
              .attributes = {count_of(rules.inputs), count_of(rules.cotangents), i,
                             static_cast<int64_t>(rules.validity)}};
    const Values tangent = rules.tangents.empty() ? Values() : Values{rules.tangents[i]};
    for (const Values& part :
         {rules.inputs, rules.cotangents, rules.gradients, rules.input_tangents, tangent}) {
      std::ranges::transform(part, std::back_inserter(node.operands), &Value::id);
    }
    output = rules.inputs.empty() ? detach(output) : build(output.graph(), std::move(node));
  }
  return outputs;
}

Values with_gradients(const Values& outputs, const Values& inputs,
                      const std::function<Values(const Values&)>& rule, Validity validity) {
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
  return with_rules(outputs, {inputs, cotangents, rule(cotangents), validity});
}

Value with_gradient(Value output, const Values& inputs, const std::function<Values(Value)>& rule) {
  return with_gradients({output}, inputs, [&](const Values& given) { return rule(given[0]); })[0];
}

Value with_slope(Value output, Value x, Value slope) {
  return with_gradient(output, {x}, [&](Value gradient) { return Values{gradient * slope}; });
}

}  // namespace loopfuse
