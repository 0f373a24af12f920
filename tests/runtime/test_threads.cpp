// Runs kernels on plain threads, which the thread sanitizer can follow and OpenMP's it cannot.

#include <doctest/doctest.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <thread>

#include "../support/loops.h"
#include "cpu/backend.h"
#include "runtime/driver.h"

namespace loopfuse::testing {
namespace {

constexpr int64_t kSteps = 7;

std::atomic<int64_t> threads_started = 0;

int32_t on_new_threads(int64_t begin, int64_t end, int64_t /*grain*/,
                       void (*body)(int64_t, int64_t, void*), void* context) {
  std::vector<std::thread> threads;
  for (int64_t i = begin + 1; i < end; ++i) {
    threads.emplace_back(body, i, i + 1, context);
    ++threads_started;
  }
  body(begin, begin + 1, context);
  std::ranges::for_each(threads, &std::thread::join);
  return 0;
}

/// Float32 tensors, filled with small numbers.
class Tensors {
 public:
  void add(const Loop& loop, const Port& port) {
    Shape shape = loop.graph[port.node].shape;
    if (port.level == Level::Step) {
      shape.insert(shape.begin(), kSteps);
    }
    std::vector<float>& values = values_.emplace_back(element_count(shape));
    for (size_t i = 0; i < values.size(); ++i) {
      values[i] = std::sin(static_cast<float>(i * i % 1009 + values_.size())) / 8;
    }
    buffers_.push_back({values.data(), contiguous_strides(shape)});
  }

  [[nodiscard]] const std::vector<Buffer>& buffers() const { return buffers_; }
  [[nodiscard]] const std::vector<std::vector<float>>& values() const { return values_; }

 private:
  std::vector<std::vector<float>> values_;
  std::vector<Buffer> buffers_;
};

Tensors tensors_for(const Loop& loop, const std::vector<Port>& ports) {
  Tensors tensors;
  for (const Port& port : ports) {
    tensors.add(loop, port);
  }
  return tensors;
}

/// The outputs, then the gradients.
std::vector<std::vector<float>> results(const Loop& loop, const Program& program, int64_t threads) {
  const Resources lent{.threads = {on_new_threads, threads}};
  const Tensors inputs = tensors_for(loop, loop.inputs);
  const Tensors outputs = tensors_for(loop, loop.outputs);
  std::vector<char> tape(program.tape(kSteps).bytes());
  run_forward(program, inputs.buffers(), outputs.buffers(), tape.data(), kSteps, lent);

  Tensors gradients;
  for (const int input : program.gradient(every_output(loop)).differentiated) {
    gradients.add(loop, loop.inputs[input]);
  }
  const Tensors given = tensors_for(loop, loop.outputs);
  run_backward(program, inputs.buffers(), given.buffers(), gradients.buffers(), tape.data(), kSteps,
               lent);

  std::vector<std::vector<float>> all = outputs.values();
  all.insert(all.end(), gradients.values().begin(), gradients.values().end());
  return all;
}

bool differ_by_rounding(const std::vector<float>& a, const std::vector<float>& b) {
  const float largest = std::abs(std::ranges::max(a, {}, [](float x) { return std::abs(x); }));
  return std::ranges::equal(a, b,
                            [&](float x, float y) { return std::abs(x - y) < largest / 1e4; });
}

void check_threads_agree(const Loop& loop, bool low_memory = false) {
  const Program program(cpu_backend(), loop, every_input(loop), low_memory);
  const auto alone = results(loop, program, 1);
  threads_started = 0;
  const auto shared = results(loop, program, 5);
  CHECK(threads_started > 0);
  CHECK(std::ranges::equal(alone, shared, differ_by_rounding));
  CHECK(shared == results(loop, program, 5));
}

TEST_CASE("threads take blocks of rows") { check_threads_agree(lstm(23, 64)); }

TEST_CASE("threads recompute segments of their own") {
  check_threads_agree(lstm(23, 64), /*low_memory=*/true);
}

TEST_CASE("threads share the products of one row") { check_threads_agree(lstm(1, 200)); }

TEST_CASE("threads share nests that reduce both axes") {
  check_threads_agree(recurrence(1001, 67, [](Value x, Value h, Value) {
    const Value mixed = tanh(x + h) * sum(h * x, {1});
    return x + mixed - sum(mixed, {0}) / 1001;
  }));
}

TEST_CASE("threads share a convolution") {
  check_threads_agree(recurrence(24, 24 * 30, [](Value x, Value h, Value weight) {
    const Value image = pad(pad(reshape(h, {24, 24, 30}), 1, 1, 1), 2, 1, 1);
    const Value windows = permute(window(window(image, 1, 3, 1, 1), 3, 3, 1, 1), {0, 1, 3, 2, 4});
    const Value filters = slice(slice(weight, 0, 0, 24), 1, 0, 216);
    return tanh(x + matmul(filters * sum(x, {1}) / 100, reshape(windows, {216, 720})));
  }));
}

}  // namespace
}  // namespace loopfuse::testing
