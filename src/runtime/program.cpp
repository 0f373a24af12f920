#include "runtime/program.h"

#include <algorithm>
#include <cmath>

namespace loopfuse {
namespace {

/// Whether a CPU recomputes faster than it reads a tape: the step does little work on a state that
/// is much larger than its inputs and outputs, so it would wait for memory.
bool prefers_recomputing(const Prepared& prepared, const Footprint& footprint) {
  constexpr int64_t kOperationsPerByte = 20;  // about what a core does while memory moves a byte
  constexpr int64_t kCachedBytesPerStep = 32 << 10;  // a level 1 cache
  constexpr int64_t kTapedPerStreamed = 4;  // an estimate of where the tape rules the traffic
  const Loop& loop = prepared.loop;
  int64_t taped = 0;
  for (const Id id : prepared.tape) {
    taped += loop.graph[id].bytes();
  }
  int64_t streamed = 0;
  for (const auto* ports : {&loop.inputs, &loop.outputs}) {
    for (const Port& port : *ports) {
      streamed += port.level == Level::Step ? loop.graph[port.node].bytes() : 0;
    }
  }
  const bool is_light = !footprint.has_products && !has_host_calls_per_step(loop);
  return is_light && taped >= kTapedPerStreamed * streamed &&
         taped * prepared.rows > kCachedBytesPerStep &&
         footprint.operations <= kOperationsPerByte * taped * prepared.lanes;
}

std::unique_ptr<Kernel> make_kernel(const Backend& backend, Loop loop) {
  std::unique_ptr<Kernel> kernel = backend.make_kernel(std::move(loop));
  dump("scheduling", [&] { return print(kernel->schedule()); });
  return kernel;
}

bool reads(const Kernel& kernel, int input) {
  return std::ranges::any_of(kernel.schedule().slots, [&](const Slot& slot) {
    return slot.used && slot.storage == Storage::Input && slot.link == input;
  });
}

/// The spare line keeps arrays of one size from competing for the same lines of the cache.
int64_t padded(int64_t bytes) { return round_up(bytes, kCacheLine) + kCacheLine; }

}  // namespace

int64_t TapeFormat::bytes() const {
  int64_t total = 0;
  for (const int64_t row : row_bytes) {
    total += padded(entries * rows * row);
  }
  return total;
}

std::vector<Layout> TapeFormat::at(char* data) const {
  std::vector<Layout> layouts;
  for (const int64_t row : row_bytes) {
    layouts.push_back({.data = data, .step = row * rows, .row = row});
    data += padded(entries * rows * row);
  }
  return layouts;
}

Program::Program(const Backend& backend, const Loop& lowered, const PortSet& wanted,
                 bool low_memory, int64_t given_rows)
    : backend_(backend),
      prepared_(prepare(lowered, wanted, given_rows, backend.vector_bytes())),
      forward_(make_kernel(backend, forward_loop(prepared_))),
      has_checkpoints_(!prepared_.tape.empty() &&
                       (low_memory || (!backend.is_gpu() &&
                                       prefers_recomputing(prepared_, forward_->footprint())))),
      differentiable_(differentiable_outputs(prepared_.loop, wanted)) {}

const Program::Gradient& Program::gradient(const Given& given) const {
  const std::scoped_lock lock(mutex_);
  Gradient& entry = gradients_[given];
  if (!entry.kernel) {
    Backward backward = backward_loop(prepared_, given);
    entry = {make_kernel(backend_, std::move(backward.loop)), std::move(backward.differentiated),
             std::move(backward.flagged)};
  }
  return entry;
}

PortSet Program::needed_by_backward() const {
  const Kernel& fullest = *gradient(differentiable_).kernel;
  PortSet needed;
  for (int input = 0; input < count_of(prepared_.loop.inputs); ++input) {
    needed.push_back(reads(fullest, input) || (has_checkpoints_ && reads(*forward_, input)));
  }
  return needed;
}

int64_t Program::segment(int64_t steps) const {
  return has_checkpoints_ ? static_cast<int64_t>(std::ceil(std::sqrt(steps))) : steps;
}

TapeFormat Program::taped_values(int64_t steps, int64_t rows, const Resizer& resize) const {
  TapeFormat format{.row_bytes = {}, .entries = steps, .rows = rows};
  const Loop& loop = forward_->schedule().loop;
  for (const Port& port : std::span(loop.outputs).last(prepared_.tape.size())) {
    format.row_bytes.push_back(resize(loop.graph[port.node].bytes()));
  }
  return format;
}

TapeFormat Program::tape(int64_t steps, const Resizer& resize) const {
  if (!has_checkpoints_) {
    return taped_values(steps, groups(resize), resize);
  }
  TapeFormat format{{}, ceil_div(steps, segment(steps)), groups(resize)};
  for (const Slot& slot : forward_->schedule().slots) {
    if (slot.storage == Storage::Carry) {
      format.row_bytes.push_back(resize(bytes_of(slot)));
    }
  }
  return format;
}

}  // namespace loopfuse
