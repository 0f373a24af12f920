// Einstein summation, as products of two operands at a time from left to right.

#include <algorithm>
#include <map>

#include "lower/composites.h"
#include "lower/rules.h"

namespace loopfuse {
namespace {

/// A tensor with one letter for each axis.
struct Term {
  Value value;
  std::string labels;
};

bool contains(std::string_view labels, char label) { return labels.find(label) != labels.npos; }

/// Those of `labels` that are, or are not, among `others`.
std::string filter(std::string labels, std::string_view others, bool among) {
  std::erase_if(labels, [&](char label) { return contains(others, label) != among; });
  return labels;
}

/// Names the axes under an ellipsis by digits, counted from the right as broadcasting aligns them.
std::string spell_out(std::string labels, int rank) {
  if (const size_t dots = labels.find("..."); dots != std::string::npos) {
    const std::string_view digits = "9876543210";
    const size_t count = rank - (labels.size() - 3);
    if (count > digits.size()) {
      throw Unsupported("`einsum` is not fused with so many axes");
    }
    labels.replace(dots, 3, digits.substr(digits.size() - count));
  }
  return labels;
}

/// Puts the axes in the order of `labels`, and sums over the rest.
Value arrange(const Term& term, const std::string& labels) {
  Ints order;
  for (const char label : labels + filter(term.labels, labels, false)) {
    order.push_back(static_cast<int64_t>(term.labels.find(label)));
  }
  const Value x = permute(term.value, order);
  return reshape(sum(x, axis_range(count_of(labels), x.rank())),
                 extents(x.shape(), 0, count_of(labels)));
}

/// Multiplies two terms, and sums over the labels that are not `needed` later.
Term contract(const Term& a, const Term& b, const std::string& needed) {
  const std::string common = filter(a.labels, b.labels, true);
  const std::string batch = filter(common, needed, true);
  const std::string inner = filter(common, needed, false);
  const std::string rows = filter(filter(a.labels, common, false), needed, true);
  const std::string columns = filter(filter(b.labels, common, false), needed, true);

  const int lead = count_of(batch);
  Value left = arrange(a, batch + rows + inner);
  Value right = arrange(b, batch + inner + columns);
  const Shape shape = joined(extents(left.shape(), 0, lead + count_of(rows)),
                             extents(right.shape(), lead + count_of(inner), right.rank()));
  left = flatten(flatten(left, lead, lead + count_of(rows)), lead + 1, lead + 1 + count_of(inner));
  right =
      flatten(flatten(right, lead, lead + count_of(inner)), lead + 1, lead + 1 + count_of(columns));
  return {reshape(inner.empty() ? left * right : product(left, right), shape),
          batch + rows + columns};
}

/// Labels the operands, and stretches each axis of extent one to the extent of its label.
std::vector<Term> parse_terms(const Arguments& c, const std::string& inputs) {
  std::vector<Term> terms;
  std::map<char, int64_t> extent_of;
  size_t start = 0;
  for (const Value& operand : c.tensors("tensors")) {
    if (!operand) {
      c.refuse("an empty operand");
    }
    const size_t end = inputs.find(',', start);
    const std::string labels = spell_out(inputs.substr(start, end - start), operand.rank());
    for (int axis = 0; axis < operand.rank(); ++axis) {
      if (contains(labels.substr(axis + 1), labels[axis])) {
        c.refuse("a letter repeated within one operand");
      }
      extent_of[labels[axis]] = std::max(extent_of[labels[axis]], operand.size(axis));
    }
    terms.push_back({cast(operand, c.result_dtype()), labels});
    start = end + 1;
  }
  for (Term& term : terms) {
    Shape shape;
    for (const char label : term.labels) {
      shape.push_back(extent_of[label]);
    }
    term.value = broadcast(term.value, shape);
  }
  return terms;
}

/// Without an arrow, the result has the ellipsis and then the letters that appear once, sorted.
std::string implied_output(std::string inputs) {
  std::erase_if(inputs, [all = inputs](char x) {
    return x == ',' || x == '.' || std::ranges::count(all, x) > 1;
  });
  std::ranges::sort(inputs);
  return "..." + inputs;
}

Value einsum(const Arguments& c) {
  if (c.result_dtype() == DType::Bool) {
    c.refuse("bool tensors");
  }
  std::string equation = c.string("equation");
  std::erase(equation, ' ');
  const size_t arrow = equation.find("->");
  const std::string inputs = equation.substr(0, arrow);
  const std::string output =
      spell_out(arrow == std::string::npos ? implied_output(inputs) : equation.substr(arrow + 2),
                count_of(c.result_shape()));
  const std::vector<Term> terms = parse_terms(c, inputs);
  Term result = terms.at(0);
  for (size_t i = 1; i < terms.size(); ++i) {
    std::string needed = output;
    for (const Term& later : std::span(terms).subspan(i + 1)) {
      needed += later.labels;
    }
    result = contract(result, terms[i], needed);
  }
  return arrange(result, output);
}

}  // namespace

// With one operand, the result may be a view.
Rules einsum_rules() { return {{"einsum", einsum, Sharing::Unknown}}; }

}  // namespace loopfuse
