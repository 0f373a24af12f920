// The libtorch side of sections/libtorch.py: each model with loopfuse::scan, and as a plain loop.

#include <ATen/TensorOperators.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/stack.h>
#include <loopfuse/torch.h>
#include <torch/csrc/utils/pybind.h>

namespace {

using at::Tensor;
using loopfuse::Tensors;

template <class Step>
Tensor unroll(const Step& step, Tensors state, const Tensor& xs, bool fused) {
  if (fused) {
    return loopfuse::scan(step, state, {xs}, {.strict = true}).second[0];
  }
  Tensors outputs;
  for (const Tensor& x : xs.unbind(0)) {
    Tensors y;
    std::tie(state, y) = step(state, {x});
    outputs.push_back(y[0]);
  }
  return at::stack(outputs);
}

/// `weights` are those of workloads.LSTM, in order.
Tensor lstm(const Tensor& xs, const Tensors& weights, bool fused) {
  const auto step = [&](const Tensors& state, const Tensors& x) {
    const Tensors gates =
        (at::linear(x[0], weights[0], weights[1]) + at::linear(state[0], weights[2])).chunk(4, 1);
    const Tensor c = gates[1].sigmoid() * state[1] + gates[0].sigmoid() * gates[2].tanh();
    const Tensor h = gates[3].sigmoid() * c.tanh();
    return std::pair{Tensors{h, c}, Tensors{h}};
  };
  const Tensor zeros = xs.new_zeros({xs.size(1), weights[2].size(1)});
  return unroll(step, {zeros, zeros}, xs, fused);
}

/// The state has the shape of one input; both `weights` mix its last axis.
Tensor gated_cell(const Tensor& xs, const Tensors& weights, bool fused) {
  const auto step = [&](const Tensors& state, const Tensors& x) {
    const Tensor gate = (x[0] + state[0].matmul(weights[0])).sigmoid();
    const Tensor candidate = (x[0] + state[0].matmul(weights[1])).tanh();
    const Tensor h = gate * state[0] + (1 - gate) * candidate;
    return std::pair{Tensors{h}, Tensors{h}};
  };
  return unroll(step, {xs.new_zeros(xs.sizes().slice(1))}, xs, fused);
}

}  // namespace

PYBIND11_MODULE(libtorch_models, module) {
  module.def("lstm", lstm);
  module.def("gated_cell", gated_cell);
}
