// Trains a convolutional gated recurrent layer, whose state is (batch, channels, height, width),
// to recall the frame that it saw one step ago.
//
//   cmake -S examples/libtorch -B build/example -Dloopfuse_DIR="$(python -m loopfuse cmake-dir)"
//   cmake --build build/example && build/example/conv_gru

#include <loopfuse/torch.h>
#include <torch/torch.h>

#include <iostream>

namespace {

using loopfuse::Tensors;
using torch::nn::Conv2d;
using torch::nn::Conv2dOptions;

class ConvGru : public torch::nn::Module {
 public:
  explicit ConvGru(int64_t channels)
      : channels_(channels),
        gates_(register_module("gates",
                               Conv2d(Conv2dOptions(1 + channels, 2 * channels, 3).padding(1)))),
        head_(register_module("head", Conv2d(Conv2dOptions(channels, 1, 1)))) {}

  /// `frames` and the result are (time, batch, 1, height, width).
  torch::Tensor forward(const torch::Tensor& frames) {
    const auto step = [this](const Tensors& state, const Tensors& x) {
      const Tensors gates = gates_(torch::cat({x[0], state[0]}, 1)).chunk(2, 1);
      const torch::Tensor h = torch::lerp(state[0], gates[0].tanh(), gates[1].sigmoid());
      return std::pair{Tensors{h}, Tensors{head_(h)}};
    };
    const torch::Tensor blank =
        frames.new_zeros({frames.size(1), channels_, frames.size(3), frames.size(4)});
    const auto [state, ys] = loopfuse::scan(step, {blank}, {frames}, {.strict = true});
    return ys[0];
  }

 private:
  int64_t channels_;
  Conv2d gates_;
  Conv2d head_;
};

}  // namespace

int main() {
  torch::manual_seed(0);
  ConvGru model(6);
  torch::optim::Adam optimizer(model.parameters(), 0.02);
  for (int iteration = 0; iteration <= 100; ++iteration) {
    const torch::Tensor frames = torch::randn({30, 4, 1, 8, 8});
    const torch::Tensor loss =
        torch::mse_loss(model.forward(frames).slice(0, 1), frames.slice(0, 0, -1));
    optimizer.zero_grad();
    loss.backward();
    optimizer.step();
    if (iteration % 20 == 0) {
      std::cout << "iteration " << iteration << ": loss " << loss.item<float>() << '\n';
    }
  }
}
