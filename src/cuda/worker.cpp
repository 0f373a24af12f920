#include "cuda/worker.h"

#include <algorithm>

#include "ir/error.h"

namespace loopfuse::cuda {
namespace {

constexpr int64_t kAlignment = 256;    // what cuBLAS's fastest kernels want
constexpr int64_t kFewestReplays = 2;  // capturing costs as much as launching once

}  // namespace

GpuWorker::GpuWorker(const Schedule& schedule, const Module& module, const Assignment& assignment)
    : Worker(schedule, assignment),
      module_(module),
      plan_(module.plan()),
      device_(module.device()),
      scope_(device_),
      queue_(assignment.resources.queue),
      replays_(module.launches_each_step(partition_.rows) &&
               !has_host_calls_per_step(schedule.loop) &&
               partition_.chunk_steps >= kFewestReplays * queue_.graph_steps &&
               Replay::is_possible(device_, queue_)) {
  rows_ = partition_.rows;
  allocate();
  bind_ports(Level::Shared, 0, 1);
  clear_totals();
  module_.launch(plan_.in(Phase::Setup), arguments(1, 1, queue_));
}

/// A graph has fixed addresses, so it cannot follow a tensor through time.
bool GpuWorker::is_staged(const Slot& slot) const {
  return (replays_ && is_per_step(schedule_.loop, slot)) || Worker::is_staged(slot);
}

bool GpuWorker::needs_memory(const Slot& slot) const {
  if (slot.storage == Storage::Partial) {
    return has_copy_per_row(slot);
  }
  return slot.used && (!is_port(slot) || is_staged(slot));
}

/// Rows and steps follow each other with no gaps, so that cuBLAS can take them as one matrix.
void GpuWorker::allocate() {
  const Loop& loop = schedule_.loop;
  int64_t step_bytes = 1;
  for (const Slot& slot : schedule_.slots) {
    step_bytes += needs_memory(slot) && is_per_step(loop, slot) ? bytes_of(slot) * rows_ : 0;
  }
  const int64_t most_steps = replays_ ? queue_.graph_steps : partition_.chunk_steps;
  partition_.chunk_steps = std::clamp<int64_t>(queue_.chunk_bytes / step_bytes, 1, most_steps);

  Ints offsets{kAlignment};  // the barrier's count and the fault come first
  for (const Slot& slot : schedule_.slots) {
    const int64_t entries = is_per_step(loop, slot) ? partition_.chunk_steps + 1 : 1;
    const int64_t rows = is_shared(loop, slot) ? 1 : rows_;
    const int64_t bytes = needs_memory(slot) ? entries * rows * bytes_of(slot) : 0;
    offsets.push_back(offsets.back() + round_up(bytes, kAlignment));
  }
  char* memory = queue_.allocate(offsets.back());
  arrivals_ = reinterpret_cast<unsigned long long*>(memory);
  fault_ = reinterpret_cast<lf::Fault*>(arrivals_ + 1);
  arrays_ = own_;
  for (size_t i = 0; i < own_.size(); ++i) {
    if (const Slot& slot = schedule_.slots[i]; needs_memory(slot)) {
      const int64_t row = is_shared(loop, slot) ? 0 : bytes_of(slot);
      own_[i] = {memory + offsets[i], is_per_step(loop, slot) ? row * rows_ : 0, row};
      // Backward meets tensors in reverse. Products stack only if working memory runs that way too.
      arrays_[i] = is_backward_ ? reversed(own_[i], partition_.chunk_steps + 1) : own_[i];
    }
  }
}

void GpuWorker::clear_totals() {
  if (plan_.may_fault) {
    module_.clear(fault_, sizeof(lf::Fault), queue_);
  }
  for (size_t i = 0; i < arrays_.size(); ++i) {
    if (const Slot& slot = schedule_.slots[i]; has_copy_per_row(slot)) {
      module_.clear(arrays_[i].data, rows_ * bytes_of(slot), queue_);
    } else if (slot.storage == Storage::Partial) {
      arrays_[i] = {arrays_[slot.link].data, 0, 0};
      module_.clear(arrays_[i].data, bytes_of(slot), queue_);
    }
  }
}

void GpuWorker::perform(const StridedCopy& copy) const {
  lf::Copy parameter{.to = copy.to,
                     .from = copy.from,
                     .elements = 1,
                     .element_bytes = static_cast<int>(copy.element_bytes)};
  for (int i = count_of(copy.axes) - 1; i >= 0; --i) {
    const StridedCopy::Axis& axis = copy.axes[i];
    if (axis.extent == 1) {
      continue;
    }
    if (parameter.rank == lf::kMostCopyAxes) {
      throw BuildError("a strided tensor has too many axes for a GPU kernel. Make it contiguous.");
    }
    parameter.axes[parameter.rank++] = {axis.extent, axis.to, axis.from};
    parameter.elements *= axis.extent;
  }
  module_.launch(parameter, queue_);
}

Arguments GpuWorker::arguments(int64_t steps, int64_t rows, const GpuQueue& queue) {
  const lf::Part part{.steps = {0, steps}, .rows = {0, rows}};
  const auto call = [this](int number, lf::Range range) {
    call_host(number, {range.first, range.last});
  };
  return {{part, fault_, arrivals_}, arrays_, queue, call};
}

void GpuWorker::run_for_rows(Phase phase) {
  module_.launch(plan_.in(phase), arguments(1, rows_, queue_));
}

void GpuWorker::queue_chunk(int64_t steps, const GpuQueue& queue) {
  const Arguments chunk = arguments(steps, rows_, queue);
  module_.launch(plan_.in(Phase::Ahead), chunk);
  module_.launch_recurrence(chunk);
  module_.launch(plan_.in(Phase::Behind), chunk);
  for (const int i : plan_.slots) {
    if (const Slot& slot = schedule_.slots[i]; slot.storage == Storage::Carry) {
      const Address last = address(arrays_[i].at<char>(steps, 0));
      device_.check(device_.driver().cuMemcpyDtoDAsync_v2(address(arrays_[i].data), last,
                                                          rows_ * bytes_of(slot), queue.stream),
                    "copy memory");
    }
  }
}

void GpuWorker::run_chunk(int64_t steps) {
  if (!replays_ || steps != partition_.chunk_steps) {
    queue_chunk(steps, queue_);
    return;
  }
  if (!replay_) {
    replay_.emplace(device_, queue_,
                    [&](const GpuQueue& capturing) { queue_chunk(steps, capturing); });
  }
  replay_->launch();
}

void GpuWorker::finish() {
  module_.launch(plan_.row_sums, arguments(1, rows_, queue_));
  module_.launch(plan_.in(Phase::Finish), arguments(1, 1, queue_));
  flush_outputs(Level::Shared, 0, 1);
  if (!plan_.may_fault) {
    return;
  }
  const DriverApi& driver = device_.driver();
  lf::Fault fault = lf::Fault::None;
  device_.check(driver.cuMemcpyDtoHAsync_v2(&fault, address(fault_), sizeof(fault), queue_.stream),
                "read memory");
  device_.check(driver.cuStreamSynchronize(queue_.stream), "finish a kernel");
  if (fault != lf::Fault::None) {
    throw KernelFault(fault);
  }
}

}  // namespace loopfuse::cuda
