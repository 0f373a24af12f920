#include <ATen/autocast_mode.h>

#include "oracle.h"

namespace loopfuse::testing {
namespace {

using Update = std::function<Tensor(const Tensor& h)>;

/// With `update` in its step, a strict scan throws for `reason`. Others warn once and give what
/// the plain loop does. `reset` undoes the update's effects.
void check_falls_back(
    std::string_view reason, const Update& update, const std::function<void()>& reset = [] {},
    const std::source_location& where = std::source_location::current()) {
  const Tensors init{leaf({3, 4})};
  const Tensors xs{leaf({8, 3, 4})};
  const Step step = [&](const Tensors& s, const Tensors& x) -> Result {
    const Tensor h = update(torch::tanh(s[0] + x[0]));
    return {{h}, {h}};
  };
  const std::string error = thrown<CaptureError>([&] { scan(step, init, xs, {.strict = true}); });
  CHECK_MESSAGE(mentions(error, reason), "at line ", where.line(), ": ", error);

  Warnings warnings;
  for (int call = 0; call < 2; ++call) {
    reset();
    const Result expected = by_hand(step, init, xs);
    reset();
    check_same(scan(step, init, xs, {}, where), expected, {init[0], xs[0]});
  }
  REQUIRE(warnings.messages.size() == 1);
  CHECK(mentions(warnings.messages[0], "test_fallback.cpp:" + std::to_string(where.line())));
}

TEST_CASE("an op that depends on strides") {
  check_falls_back("aten::as_strided(float64[3, 4])",
                   [](const Tensor& h) { return h.as_strided({3, 4}, {1, 3}) * 1; });
}

TEST_CASE("the cost model leaves a step of little but a host call to libtorch") {
  const Step step = [](const Tensors& s, const Tensors& x) -> Result {
    return {{(s[0] + x[0]).sinc()}, {}};
  };
  Warnings warnings;
  scan(step, {noise({4})}, {noise({40, 4})});
  REQUIRE(warnings.messages.size() == 1);
  CHECK(mentions(warnings.messages[0], "has to run aten::sinc(float64[4])"));
}

TEST_CASE("a matrix that is singular within rounding is left to libtorch") {
  const Tensor matrix = torch::tensor({{1.0, 1.0}, {1.0, 1 + 0x1p-52}}, torch::kFloat64);
  const Step step = [&](const Tensors& s, const Tensors& x) -> Result {
    return {{torch::linalg_solve(matrix, s[0] + x[0]).sign()}, {}};
  };
  const Tensors init{noise({2})};
  const Tensors xs{noise({8, 2})};
  Warnings warnings;
  check_same(scan(step, init, xs), by_hand(step, init, xs), {});
  REQUIRE(warnings.messages.size() == 1);
  CHECK(mentions(warnings.messages[0], "singular"));
}

TEST_CASE("values that are read") {
  check_falls_back("reads a value",
                   [](const Tensor& h) { return h.sum().item<double>() < 99 ? h : -h; });
  check_falls_back("reads a value", [](const Tensor& h) { return h.equal(-h) ? -h : h; });
  check_falls_back("shape that depends",
                   [](const Tensor& h) { return h / h.index({h > -2}).size(0); });
}

TEST_CASE("random numbers keep their stream") {
  const auto seed = [] { torch::manual_seed(1); };
  check_falls_back("dropout", [](const Tensor& h) { return torch::dropout(h, 0.5, true); }, seed);
  check_falls_back(
      "reads a value", [](const Tensor& h) { return torch::rand({}).item<float>() < 0.9 ? h : -h; },
      seed);
}

TEST_CASE("a counter in the step") {
  int t = 0;
  check_falls_back("second step differs", [&](const Tensor& h) { return h / ++t; }, [&] { t = 0; });
  const Tensors weights = noise({8, 4}).unbind();
  t = 0;
  check_falls_back(
      "another one", [&](const Tensor& h) { return h * weights.at(t++); }, [&] { t = 0; });
}

TEST_CASE("captured tensors that are edited") {
  const Tensor total = torch::zeros({3, 4}, torch::kFloat64);
  check_falls_back(
      "edits a captured", [&](const Tensor& h) { return h + total.add_(h.detach()); },
      [&] { total.zero_(); });

  torch::nn::BatchNorm1d norm(4);
  norm->to(torch::kFloat64);
  check_falls_back("in place", [&](const Tensor& h) { return norm(h); });

  const Tensor mean = noise({4});
  const Tensor variance = noise({4}).exp();
  check_falls_back("running statistics", [&](const Tensor& h) {
    return torch::batch_norm(h, {}, {}, mean, variance, true, 0.1, 1e-5, false);
  });
}

TEST_CASE("statistics are updated even if the result is unused") {
  const Tensor mean = noise({4});
  const Tensor variance = noise({4}).exp();
  check_falls_back("running statistics", [&](const Tensor& h) {
    torch::batch_norm(h, {}, {}, mean, variance, true, 0.1, 1e-5, false);
    return h;
  });
}

TEST_CASE("tensors that escape") {
  Tensors log;
  const Update logged = [&](const Tensor& h) {
    log.push_back(h);
    return h * 2;
  };
  check_falls_back("stores a tensor", logged, [&] { log.clear(); });
  REQUIRE(log.size() == 8);
}

TEST_CASE("memory that is reached directly") {
  check_falls_back("through a pointer", [](const Tensor& h) {
    const Tensor mask = torch::ones({4}, torch::kFloat64);
    mask.data_ptr<double>()[1] = 0;
    return h * mask;
  });
  check_falls_back("through a pointer", [](const Tensor& h) {
    return h + torch::tensor(std::vector<double>{1, 2, 3, 4}, torch::kFloat64);
  });
}

struct ReverseGradient : torch::autograd::Function<ReverseGradient> {
  static Tensor forward(torch::autograd::AutogradContext* /*context*/, const Tensor& x) {
    return x * 1;
  }
  static Tensors backward(torch::autograd::AutogradContext* /*context*/, const Tensors& given) {
    return {-given[0]};
  }
};

TEST_CASE("custom functions and hooks") {
  check_falls_back("custom autograd", [](const Tensor& h) { return ReverseGradient::apply(h); });
  check_falls_back("custom autograd",
                   [](const Tensor& h) { return ReverseGradient::apply(h).sin(); });
  check_falls_back("hook", [](const Tensor& h) {
    h.register_hook([](const Tensor& gradient) { return gradient * 2; });
    return h;
  });
}

TEST_CASE("a custom function fuses when no gradient is needed") {
  const torch::NoGradGuard no_grad;
  const Step step = [](const Tensors& s, const Tensors& x) -> Result {
    return {{ReverseGradient::apply(s[0] + x[0])}, {}};
  };
  check_fused(step, {leaf({4})}, {leaf({6, 4})}, {});
}

TEST_CASE("autocast") {
  check_falls_back("autocast", [](const Tensor& h) {
    at::autocast::set_autocast_enabled(torch::kCPU, true);
    Tensor result = h.sin();
    at::autocast::set_autocast_enabled(torch::kCPU, false);
    return result;
  });
}

TEST_CASE("a mutable step") {
  const auto step = [t = 0](const Tensors& s, const Tensors& /*x*/) mutable -> Result {
    return {{++t == 5 ? -s[0] : s[0] * 1}, {}};
  };
  const Tensor start = noise({2});
  Warnings warnings;
  auto copy = step;
  check_close(scan(copy, {start}, {}, {.length = 6}).first, {-start});
  REQUIRE(warnings.messages.size() == 1);
  CHECK(mentions(warnings.messages[0], "mutable"));
}

TEST_CASE("a state that grows") {
  const Step step = [](const Tensors& s, const Tensors& x) -> Result {
    return {{torch::cat({s[0], x[0]})}, {s[0].sum()}};
  };
  const Tensors init{leaf({2})};
  const Tensors xs{leaf({5, 2})};
  Warnings warnings;
  const ScanOptions backwards{.reverse = true};
  check_same(scan(step, init, xs, backwards), by_hand(step, init, xs, backwards), xs);
  REQUIRE(warnings.messages.size() == 1);
}

TEST_CASE("tensors on another device") {
  const Step step = [](const Tensors& s, const Tensors& x) -> Result { return {{s[0] + x[0]}, s}; };
  const Tensor xs = torch::empty({5, 2}, torch::kMeta);
  Warnings warnings;
  const Tensor ys = scan(step, {xs[0]}, {xs}).second.at(0);
  CHECK(ys.is_meta());
  CHECK(ys.sizes() == xs.sizes());
  REQUIRE(warnings.messages.size() == 1);
  CHECK(mentions(warnings.messages[0], "only CPU and CUDA"));
}

}  // namespace
}  // namespace loopfuse::testing
