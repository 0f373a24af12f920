// Matrix products and what is built on them.

#include <cmath>

#include "lower/composites.h"
#include "lower/rules.h"

namespace loopfuse {
namespace {

/// Not a matrix product: with nothing to sum, the kernels for those would only be slower.
Value outer(Value a, Value b) { return unsqueeze(a, 1) * b; }

Value dot(Value a, Value b) { return reshape(sum(a * b, {0}), {}); }

/// `beta * self + alpha * product`. With a beta of zero, even a NaN in `self` is ignored.
Value accumulate(const Arguments& c, Value term) {
  term = term * c["alpha"];
  const Value beta = c["beta"];
  if (beta.op() != Op::Constant) {
    return term + where(equal(beta, 0), 0, c["self"]) * beta;
  }
  return is_number(beta, 0) ? term : term + c["self"] * beta;
}

/// einsum and broadcasting write outer and inner products as batches of thin matrices.
Value batched(Value a, Value b) {
  if (a.size(-1) == 1) {
    return a * b;
  }
  if (a.size(-2) == 1 && b.size(-1) == 1) {
    return sum(a * transpose(b), {2});
  }
  return matmul(a, b);
}

Value addbmm(const Arguments& c) {
  return accumulate(c, squeeze(sum(batched(c["batch1"], c["batch2"]), {0}), 0));
}

Value cross(const Arguments& c) {
  const int axis = c.axis("dim", count_of(c.result_shape()));
  const auto turned = [&](Arguments::Name name, int64_t by) {
    const Value x = c[name];
    return concat({slice(x, axis, by, 3 - by), slice(x, axis, 0, by)}, axis);
  };
  return turned("self", 1) * turned("other", 2) - turned("self", 2) * turned("other", 1);
}

/// For rows `a` and `b` and a weight of (outputs, a's width, b's width).
Value bilinear(Value a, Value weight, Value b) {
  const Value partial = product(b, transpose(flatten(weight, 0, 2)));
  const Shape batch = extents(a.shape(), 0, a.rank() - 1);
  const Value terms = reshape(partial, joined(batch, {weight.size(0), weight.size(1)})) *
                      unsqueeze(a, a.rank() - 1);
  return squeeze(sum(terms, {a.rank()}), a.rank());
}

Value trilinear(const Arguments& c) {
  if (c.integers("expand1") != Ints{1, 3} || c.integers("expand2") != Ints{0} ||
      c.integers("expand3") != Ints{1, 2} || c.integers("sumdim") != Ints{2, 3}) {
    c.refuse("other axes than those of `bilinear`");
  }
  return bilinear(c["i1"], c["i2"], c["i3"]);
}

/// With grouped queries, several heads share each key and value.
Value for_each_head(Value shared, Value query) {
  if (shared.rank() < 3 || query.rank() < 3 || shared.size(-3) >= query.size(-3)) {
    return shared;
  }
  return repeat_axis(shared, shared.rank() - 3, query.size(-3) / shared.size(-3),
                     /*each_element=*/true);
}

Value attention(const Arguments& c) {
  const Value query = c["query"];
  const Value key = for_each_head(c["key"], query);
  if (c.number("dropout_p") != 0) {
    c.refuse("dropout");
  }
  const double usual_scale = 1 / std::sqrt(static_cast<double>(query.size(-1)));
  Value scores = product(query, transpose(key)) * c.as("scale", query.dtype(), usual_scale);
  if (c.flag("is_causal")) {
    const Shape pairs{query.size(-2), key.size(-2)};
    // This one aligns the last query with the last key, and the others the first with the first.
    if (c.op() == "_scaled_dot_product_flash_attention" && pairs[0] != pairs[1]) {
      c.refuse("a causal mask that is not square");
    }
    scores =
        where(positions(c.graph(), pairs, 1) <= positions(c.graph(), pairs, 0), scores, -kInfinity);
  }
  if (const Value mask = c.tensor(c.has("attn_bias") ? "attn_bias" : "attn_mask")) {
    scores = mask.dtype() == DType::Bool ? where(mask, scores, -kInfinity)
                                         : scores + cast(mask, scores.dtype());
  }
  return product(masked_softmax(scores, scores.rank() - 1), for_each_head(c["value"], query));
}

}  // namespace

Rules product_rules() {
  using C = const Arguments&;
  return {
      {"mm", [](C c) { return matmul(c["self"], c["mat2"]); }},
      {"bmm", [](C c) { return batched(c["self"], c["mat2"]); }},
      {"matmul linalg_matmul", [](C c) { return product(c["self"], c["other"]); }},
      {"mv", [](C c) { return linear(c["vec"], c["self"], {}); }},
      {"dot", [](C c) { return dot(c["self"], c["tensor"]); }},
      {"vdot", [](C c) { return dot(c["self"], c["other"]); }},
      {"outer ger", [](C c) { return outer(c["self"], c["vec2"]); }},
      {"linalg_cross", cross},

      {"addmm", [](C c) { return accumulate(c, matmul(c["mat1"], c["mat2"])); }},
      {"addmv", [](C c) { return accumulate(c, linear(c["vec"], c["mat"], {})); }},
      {"addr", [](C c) { return accumulate(c, outer(c["vec1"], c["vec2"])); }},
      {"baddbmm", [](C c) { return accumulate(c, batched(c["batch1"], c["batch2"])); }},
      {"addbmm", addbmm},

      {"linear", [](C c) { return linear(c["input"], c["weight"], c["bias"]); }},
      {"bilinear",
       [](C c) { return plus(bilinear(c["input1"], c["weight"], c["input2"]), c["bias"]); }},
      {"_trilinear", trilinear},
      {"scaled_dot_product_attention _scaled_dot_product_flash_attention_for_cpu", attention},
      {"_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention "
       "_scaled_dot_product_flash_attention",
       attention},
  };
}

}  // namespace loopfuse
