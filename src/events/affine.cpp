#include "events/affine.h"

#include <algorithm>

namespace loopfuse::events {
namespace {

/// Coefficients and then the offset; or nothing at all, for a value that is not affine.
using Form = Values;

/// The operands that an op is jointly linear in while the others stay fixed.
std::vector<int> linear_operands(const Node& node, const NodeSet& varies) {
  switch (node.op) {
    case Op::Add:
    case Op::Sub:
      return {0, 1};
    case Op::Neg:
    case Op::Div:
      return {0};
    case Op::Mul:
      return {varies[node.operands[0]] ? 0 : 1};
    case Op::Where:
      return {1, 2};
    default:
      return {};
  }
}

/// A linear op acts on each term separately.
Form form_of(Graph& graph, const Node& node, const NodeSet& varies, const std::vector<Form>& forms,
             int terms) {
  const std::vector<int> linear = linear_operands(node, varies);
  for (int i = 0; i < count_of(node.operands); ++i) {
    const Id operand = node.operands[i];
    if (varies[operand] && (forms[operand].empty() || std::ranges::count(linear, i) == 0)) {
      return {};
    }
  }
  const Value zero = constant(graph, 0, DType::Float64);
  Form form(terms);
  for (int term = 0; term < terms; ++term) {
    Node part = node;
    bool is_zero = true;
    for (const int i : linear) {
      const Value given = forms[node.operands[i]][term];
      part.operands[i] = (given ? given : zero).id();
      is_zero = is_zero && !given;
    }
    if (!is_zero) {
      form[term] = build(graph, std::move(part));
    }
  }
  return form;
}

}  // namespace

std::optional<std::vector<Values>> affine_forms(Graph& graph, const Ids& values,
                                                const Ids& variables) {
  const auto position = [&](Id id) { return std::ranges::find(variables, id) - variables.begin(); };
  const int offset = count_of(variables);
  const NodeSet varies = downstream_of(graph, [&](Id id) { return position(id) < offset; });
  std::vector<Form> forms(graph.size(), Form(offset + 1));
  for (Id id = 0; id < count_of(forms); ++id) {
    const Node& node = graph[id];
    if (!varies[id]) {
      const bool is_zero = node.op == Op::Constant && node.number == 0;
      forms[id][offset] = is_zero ? Value() : Value(graph, id);
    } else if (node.op == Op::Input) {
      forms[id][position(id)] = constant(graph, 1, DType::Float64);
    } else {
      forms[id] = form_of(graph, node, varies, forms, offset + 1);
    }
  }
  std::vector<Values> rows;
  for (const Id id : values) {
    if (forms[id].empty()) {
      return std::nullopt;
    }
    rows.push_back(forms[id]);
  }
  return rows;
}

}  // namespace loopfuse::events
