#include <thread>

#include "oracle.h"

namespace loopfuse::testing {
namespace {

using torch::indexing::None;
using torch::indexing::Slice;

/// A tanh RNN with its data.
struct Rnn {
  Tensor w = leaf({4, 4});
  Tensors init{leaf({3, 4})};
  Tensors xs{leaf({11, 3, 4})};
  Tensors leaves{w, init[0], xs[0]};
  Step step = [this](const Tensors& s, const Tensors& x) -> Result {
    const Tensor h = torch::tanh(x[0] + s[0].matmul(w));
    return {{h}, {h}};
  };
};

TEST_CASE("an lstm made of modules") {
  torch::nn::Linear ih(4, 20);
  torch::nn::Linear hh(torch::nn::LinearOptions(5, 20).bias(false));
  ih->to(torch::kFloat64);
  hh->to(torch::kFloat64);
  const Step step = [&](const Tensors& s, const Tensors& x) -> Result {
    const Tensors gates = (ih(x[0]) + hh(s[0])).chunk(4, 1);
    const Tensor c = gates[1].sigmoid() * s[1] + gates[0].sigmoid() * gates[2].tanh();
    const Tensor h = gates[3].sigmoid() * c.tanh();
    return {{h, c}, {h}};
  };
  const Tensor both = leaf({3, 5});
  const Tensor xs = leaf({13, 3, 4});
  check_fused(step, {both, both}, {xs}, {both, xs, ih->weight, ih->bias, hh->weight});
}

TEST_CASE("host calls") {
  Rnn rnn;
  const Step step = [&](const Tensors& s, const Tensors& x) -> Result {
    const Tensor mixed = x[0] + s[0].matmul(torch::linalg_matrix_exp(rnn.w * 0.1));
    const Tensor smooth =
        torch::fft::irfft(torch::fft::rfft(mixed) * c10::complex<double>(0.5, 0.2));
    const Tensor h = (smooth / (1 + torch::linalg_svdvals(mixed)[0])).sinc_();
    return {{h}, {h}};
  };
  check_fused(step, rnn.init, rnn.xs, rnn.leaves);
  check_fused(step, rnn.init, rnn.xs, rnn.leaves, {.low_memory = true});
}

TEST_CASE("linear algebra and sorting") {
  Rnn rnn;
  const Tensor unit = torch::eye(4, torch::kFloat64);
  const Step step = [&](const Tensors& s, const Tensors& x) -> Result {
    const Tensor spread = s[0].t().matmul(s[0]) + unit;
    const Tensor white = torch::cholesky_solve(x[0].t(), torch::linalg_cholesky(spread)).t();
    const Tensor h = torch::linalg_solve(rnn.w + 9 * unit, white.t()).t() + spread.logdet();
    return {{std::get<0>(h.sort(1)).tanh()}, {spread.inverse(), std::get<0>(h.topk(2))}};
  };
  check_fused(step, rnn.init, rnn.xs, rnn.leaves);
}

TEST_CASE("a complex state") {
  Rnn rnn;
  const Tensor pole = torch::complex(rnn.w[0], rnn.w[1]).detach().requires_grad_();
  const Tensor start = torch::zeros({3, 4}, torch::kComplexDouble);
  const Step step = [&](const Tensors& s, const Tensors& x) -> Result {
    const Tensor h = s[0].conj() * pole / (1 + pole.abs()) + x[0];
    return {{h}, {torch::imag(h)}};
  };
  const Tensors leaves{pole, rnn.xs[0]};
  const Result fused = scan(step, {start}, rnn.xs, {.strict = true});
  const Result plain = by_hand(step, {start}, rnn.xs);
  check_close(flat(fused), flat(plain));
  check_close(gradients(fused.second, leaves), gradients(plain.second, leaves));
}

TEST_CASE("an image shaped state") {
  const Tensor kernel = leaf({3, 5, 3, 3});
  const Step step = [&](const Tensors& s, const Tensors& x) -> Result {
    const Tensor gate = torch::conv2d(torch::cat({s[0], x[0]}, 1), kernel, {}, 1, 1).sigmoid();
    const Tensor h = (1 - gate) * s[0] + gate * (2 / (1 + gate));
    return {{h}, {h.mean({2, 3})}};
  };
  const Tensor h = leaf({2, 3, 4, 5});
  const Tensor xs = leaf({7, 2, 2, 4, 5});
  check_fused(step, {h}, {xs}, {h, xs, kernel});
}

TEST_CASE("reverse and low memory") {
  const Rnn rnn;
  check_fused(rnn.step, rnn.init, rnn.xs, rnn.leaves, {.reverse = true});
  check_fused(rnn.step, rnn.init, rnn.xs, rnn.leaves, {.low_memory = true});
}

TEST_CASE("the kernel runs the steps") {
  const Rnn rnn;
  int calls = 0;
  const auto counted = [&](const Tensors& s, const Tensors& x) {
    ++calls;
    return rnn.step(s, x);
  };
  const Result result = scan(counted, rnn.init, rnn.xs);
  CHECK(calls == 2);
  CHECK(mentions(result.second[0].grad_fn()->name(), "FusedScan"));
}

TEST_CASE("short sequences and strided inputs") {
  const Rnn rnn;
  for (const int64_t steps : {1, 2, 3}) {
    check_fused(rnn.step, rnn.init, {rnn.xs[0].narrow(0, 1, steps)}, rnn.leaves);
  }
  const Tensor row = leaf({4});
  const Tensor batch_first = leaf({3, 4, 9});
  check_fused(rnn.step, {row.expand({3, 4})}, {batch_first.permute({2, 0, 1})}, {row, batch_first});
}

TEST_CASE("captured values may change between calls") {
  Rnn rnn;
  Tensor gain = torch::full({}, 0.5, torch::kFloat64);
  double leak = 0.25;
  const Step step = [&](const Tensors& s, const Tensors& x) -> Result {
    return {{rnn.step(s, x).first[0] * gain.item<double>() + leak * s[0]}, {}};
  };
  const auto check_now = [&] { check_fused(step, rnn.init, rnn.xs, {rnn.w, rnn.xs[0]}); };
  check_now();
  rnn.w.detach().mul_(2);
  check_now();
  rnn.w = leaf({4, 4});
  check_now();
  gain.fill_(0.75);
  check_now();
  leak += 1e-8;
  check_now();
}

TEST_CASE("in place ops leave the callers tensors alone") {
  const Tensor columns = torch::tensor({0, 2});
  const Step step = [&](const Tensors& s, const Tensors& x) -> Result {
    Tensor h = s[0];
    h.mul_(0.5).add_(x[0].mul_(2));
    h.index_put_({Slice(), 1}, x[0].select(1, 0).clone().sin());
    h.index_put_({0, Slice(2, None)}, 0.25);
    h.index_put_({Slice(), columns}, h.narrow(1, 2, 2) * 0.5);
    return {{h}, {h}};
  };
  const Rnn rnn;
  const Tensors before{rnn.init[0].clone(), rnn.xs[0].clone()};
  check_fused(step, rnn.init, rnn.xs, rnn.leaves);
  check_close({rnn.init[0], rnn.xs[0]}, before);
}

TEST_CASE("regions without gradient") {
  const Rnn rnn;
  const Step step = [&](const Tensors& s, const Tensors& x) -> Result {
    Tensor scale;
    {
      const torch::NoGradGuard no_grad;
      scale = 1 + s[0].abs().mean();
    }
    const Tensor h = rnn.step(s, x).first[0];
    return {{h / scale + 0.1 * s[0].detach()}, {scale, h > 0}};
  };
  check_fused(step, rnn.init, rnn.xs, rnn.leaves);
  CHECK(!scan(step, rnn.init, rnn.xs, {.strict = true}).second[0].requires_grad());
}

TEST_CASE("tensors that are wrapped without an op") {
  const Rnn rnn;
  const Step step = [&](const Tensors& s, const Tensors& x) -> Result {
    Tensor padded = torch::zeros({3, 6}, torch::kFloat64);
    padded.index_put_({Slice(), Slice(1, 5)}, s[0]);
    const Tensor h = padded.narrow(1, 0, 4) * torch::ones_like(x[0]) + x[0] * s[0].data();
    return {{h.tanh()}, {padded}};
  };
  check_fused(step, rnn.init, rnn.xs, rnn.leaves);
}

TEST_CASE("common layers") {
  torch::nn::GRUCell gru(4, 4);
  torch::nn::LSTMCell lstm(4, 4);
  torch::nn::Sequential head(torch::nn::LayerNorm(torch::nn::LayerNormOptions({4})),
                             torch::nn::BatchNorm1d(4), torch::nn::Dropout(0.5), torch::nn::GELU(),
                             torch::nn::Linear(4, 2), torch::nn::Softmax(1));
  gru->to(torch::kFloat64);
  lstm->to(torch::kFloat64);
  head->to(torch::kFloat64);
  head->eval();
  const Step step = [&](const Tensors& s, const Tensors& x) -> Result {
    const auto [h, c] = lstm(gru(x[0], s[0]), std::tuple{s[0], s[1]});
    return {{h, torch::where(c > 0, c, c.clamp(-0.1, 0))}, {head->forward(h)}};
  };
  const Rnn rnn;
  check_fused(step, {rnn.init[0], noise({3, 4})}, rnn.xs,
              {rnn.xs[0], gru->weight_hh, lstm->bias_ih, head->parameters()[0]});
}

TEST_CASE("narrow integers") {
  const Tensor table = leaf({4, 2});
  const Tensor scales = torch::tensor({1, -2}, torch::kInt16);
  const Step step = [&](const Tensors& s, const Tensors& x) -> Result {
    const Tensor h = torch::tanh(s[0] + torch::embedding(table, x[0]) * scales);
    return {{h, s[1] + 100}, {h.argmax(1).to(torch::kInt32)}};
  };
  const Tensor counts = torch::arange(3, torch::kUInt8);
  check_fused(step, {noise({3, 2}), counts}, {torch::randint(4, {7, 3}, torch::kInt32)}, {table});
}

TEST_CASE("no grad and inference modes") {
  const Rnn rnn;
  {
    const torch::NoGradGuard no_grad;
    check_fused(rnn.step, rnn.init, rnn.xs, {});
  }
  const c10::InferenceMode inference;
  check_fused(rnn.step, {noise({3, 4})}, {noise({11, 3, 4})}, {});
}

TEST_CASE("results that are inputs") {
  const Rnn rnn;
  const Tensor other = leaf({3, 4});
  const Step step = [&](const Tensors& s, const Tensors& x) -> Result {
    return {{s[1], x[0]}, {s[0], rnn.w, x[0].to(torch::kFloat64)}};
  };
  check_fused(step, {rnn.init[0], other}, rnn.xs, {rnn.w, rnn.init[0], rnn.xs[0], other});
}

TEST_CASE("a length instead of xs") {
  const Step step = [](const Tensors& s, const Tensors& /*x*/) -> Result {
    const Tensor time = s[1].to(torch::kFloat64);
    return {{(s[0] + time).sin() * torch::tensor({1.0, 0.5}, torch::kFloat64), s[1] + 1}, {s[0]}};
  };
  const Tensor start = leaf({2});
  check_fused(step, {start, torch::zeros({}, torch::kInt64)}, {}, {start}, {.length = 9});
}

TEST_CASE("second derivatives") {
  Rnn rnn;
  rnn.init[0] = rnn.w.narrow(0, 0, 3).sin();  // one input depends on another
  const auto second = [&](const Result& result) {
    return gradients(gradients(flat(result), {rnn.w, rnn.xs[0]}, true), {rnn.w, rnn.xs[0]});
  };
  check_close(second(scan(rnn.step, rnn.init, rnn.xs, {.strict = true})),
              second(by_hand(rnn.step, rnn.init, rnn.xs)));

  const Result fused = scan(rnn.step, rnn.init, rnn.xs, {.strict = true});
  const Tensors first = gradients(flat(fused), {rnn.xs[0]}, true);
  CHECK(mentions(first[0].grad_fn()->name(), "StageNode"));  // and so no replay
  const auto third = [&](const Tensors& slopes) {
    return gradients(gradients(slopes, {rnn.w}, true), {rnn.w, rnn.xs[0]});
  };
  check_close(third(first),
              third(gradients(flat(by_hand(rnn.step, rnn.init, rnn.xs)), {rnn.xs[0]}, true)));
}

TEST_CASE("editing a weight before backward is an error") {
  const Rnn rnn;
  const Result result = scan(rnn.step, rnn.init, rnn.xs, {.strict = true});
  rnn.w.detach().mul_(2);
  CHECK(mentions(thrown<c10::Error>([&] { gradients(flat(result), rnn.leaves); }), "inplace"));
}

TEST_CASE("a scan inside a step") {
  const Rnn rnn;
  const Tensors xs{leaf({5, 3, 3, 4})};
  const Step outer = [&](const Tensors& s, const Tensors& x) {
    return scan(rnn.step, s, x, {.strict = true});
  };
  const Step plain = [&](const Tensors& s, const Tensors& x) { return by_hand(rnn.step, s, x); };
  check_same(scan(outer, rnn.init, xs, {.strict = true}), by_hand(plain, rnn.init, xs),
             {rnn.w, xs[0]});
}

TEST_CASE("scans on two threads") {
  const auto work = [](std::string& failure) {
    failure = thrown<std::exception>([] {
      const Rnn rnn;
      for (int i = 0; i < 10; ++i) {
        check_fused(rnn.step, rnn.init, rnn.xs, rnn.leaves);
      }
    });
  };
  std::string there;
  std::string here;
  std::thread thread(work, std::ref(there));
  work(here);
  thread.join();
  CHECK(here + there == "");
}

}  // namespace
}  // namespace loopfuse::testing
