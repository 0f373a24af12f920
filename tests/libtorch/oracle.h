#pragma once

#include <loopfuse/torch.h>
#include <torch/torch.h>

// libtorch has a CHECK of its own, and a toString that doctest would take for the user's.
#undef CHECK
#define DOCTEST_CONFIG_DOUBLE_STRINGIFY
#include <doctest/doctest.h>

#include "../support/messages.h"

namespace loopfuse::testing {

using torch::Tensor;
using Result = std::pair<Tensors, Tensors>;
using Step = std::function<Result(const Tensors& s, const Tensors& x)>;

inline Tensor noise(at::IntArrayRef shape) { return torch::randn(shape, torch::kFloat64) / 2; }

inline Tensor leaf(at::IntArrayRef shape) { return noise(shape).requires_grad_(); }

/// The loop as a user would write it.
inline Result by_hand(const Step& step, Tensors state, const Tensors& xs,
                      const ScanOptions& options = {}) {
  const int64_t steps = options.length ? *options.length : xs.at(0).size(0);
  std::vector<Tensors> columns;
  for (int64_t done = 0; done < steps; ++done) {
    const int64_t t = options.reverse ? steps - 1 - done : done;
    Tensors x;
    for (const Tensor& sequence : xs) {
      x.push_back(sequence[t].clone());
    }
    for (Tensor& tensor : state) {
      tensor = tensor.clone(torch::MemoryFormat::Contiguous);
    }
    Tensors y;
    std::tie(state, y) = step(state, x);
    columns.resize(y.size(), Tensors(steps));
    for (size_t i = 0; i < y.size(); ++i) {
      columns[i][t] = y[i];
    }
  }
  Tensors ys;
  for (const Tensors& column : columns) {
    ys.push_back(torch::stack(column));
  }
  return {state, ys};
}

inline Tensors flat(Result result) {
  result.first.insert(result.first.end(), result.second.begin(), result.second.end());
  return result.first;
}

inline void check_close(const Tensors& actual, const Tensors& expected) {
  REQUIRE(actual.size() == expected.size());
  for (size_t i = 0; i < actual.size(); ++i) {
    CHECK(actual[i].sizes() == expected[i].sizes());
    CHECK(actual[i].device() == expected[i].device());
    CHECK(actual[i].scalar_type() == expected[i].scalar_type());
    CHECK(torch::allclose(actual[i].cpu(), expected[i].cpu(), 1e-10, 1e-10));
  }
}

/// Of a loss that weighs every element of every result differently.
inline Tensors gradients(const Tensors& results, const Tensors& leaves, bool create_graph = false) {
  Tensor loss = torch::zeros({}, torch::kFloat64);
  double phase = 0;
  for (const Tensor& result : results) {
    const Tensor weights = (torch::arange(result.numel(), torch::kFloat64) + ++phase).sin();
    loss = loss + (result.cpu().flatten() * weights).sum();
  }
  Tensors found = torch::autograd::grad({loss}, leaves, {}, true, create_graph, true);
  for (size_t i = 0; i < found.size(); ++i) {
    found[i] = found[i].defined() ? found[i] : torch::zeros_like(leaves[i]);
  }
  return found;
}

inline void check_same(const Result& actual, const Result& expected, const Tensors& leaves) {
  REQUIRE(actual.first.size() == expected.first.size());
  check_close(flat(actual), flat(expected));
  if (!leaves.empty()) {
    check_close(gradients(flat(actual), leaves), gradients(flat(expected), leaves));
  }
}

/// A strict scan agrees with the plain loop, in its values and in the gradients of `leaves`.
inline void check_fused(const Step& step, const Tensors& init, const Tensors& xs,
                        const Tensors& leaves, ScanOptions options = {}) {
  options.strict = true;
  check_same(scan(step, init, xs, options), by_hand(step, init, xs, options), leaves);
}

/// Collects this thread's warnings while it lives.
class Warnings : public c10::WarningHandler {
 public:
  void process(const c10::Warning& warning) override { messages.push_back(warning.msg()); }

  std::vector<std::string> messages;

 private:
  c10::WarningUtils::WarningHandlerGuard guard_{this};
};

}  // namespace loopfuse::testing
