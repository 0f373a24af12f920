#include "cuda/execution.h"

#include <algorithm>
#include <utility>

#include "ir/error.h"
#include "runtime/run.h"

namespace loopfuse::cuda {
namespace {

constexpr int64_t kAlignment = 256;    // what cuBLAS's fastest kernels want
constexpr int64_t kFewestReplays = 2;  // capturing costs as much as launching once
constexpr lf::Range kOnce{0, 1};

Address address(const void* pointer) { return reinterpret_cast<Address>(pointer); }

/// The same entries, last first.
lf::Array reversed(const lf::Array& array, int64_t entries) {
  return {array.at<char>(entries - 1, 0), -array.step, array.row};
}

}  // namespace

Execution::Execution(const Module& module, Ports ports, int64_t most_steps, int64_t rows,
                     bool backward, const Queue& queue)
    : module_(module),
      schedule_(module.schedule()),
      device_(module.device()),
      queue_(&queue),
      ports_(std::move(ports)),
      rows_(rows),
      backward_(backward),
      replays_(module.launches_each_step(rows) &&
               most_steps >= kFewestReplays * queue.graph_steps &&
               Replay::is_possible(device_, queue)),
      own_(schedule_.slots.size()) {
  allocate(replays_ ? queue.graph_steps : most_steps);
  bind_ports(Level::Shared, 0, 1);
  clear_totals();
  run(module_.code().in(Phase::Setup), kOnce, 1);
  bind_ports(Level::Row, 0, 1);
  run(module_.code().in(Phase::Begin), kOnce, rows_);
}

/// A graph has fixed addresses, so it cannot follow a tensor through time.
bool Execution::is_staged(const Slot& slot) const {
  return (replays_ && is_per_step(slot)) || needs_staging(schedule_.loop, ports_, slot, rows_);
}

bool Execution::needs_memory(const Slot& slot) const {
  if (slot.storage == Storage::Partial) {
    return has_copy_per_row(slot);
  }
  return slot.used && (!is_port(slot) || is_staged(slot));
}

bool Execution::is_per_step(const Slot& slot) const {
  return is_port(slot) ? port_of(schedule_.loop, slot).level == Level::Step
                       : slot.storage == Storage::Chunk || slot.storage == Storage::Carry;
}

int64_t Execution::rows_of(const Slot& slot) const {
  return is_shared(schedule_.loop, slot) ? 1 : rows_;
}

/// Rows and steps follow each other with no gaps, so that cuBLAS can take them as one matrix.
void Execution::allocate(int64_t most_steps) {
  int64_t step_bytes = 1;
  for (const Slot& slot : schedule_.slots) {
    step_bytes += needs_memory(slot) && is_per_step(slot) ? bytes_of(slot) * rows_ : 0;
  }
  chunk_steps_ = std::clamp<int64_t>(queue_->chunk_bytes / step_bytes, 1, most_steps);

  Ints offsets{kAlignment};  // the barrier's count and the fault come first
  for (const Slot& slot : schedule_.slots) {
    const int64_t entries = is_per_step(slot) ? chunk_steps_ + 1 : 1;
    const int64_t bytes = needs_memory(slot) ? entries * rows_of(slot) * bytes_of(slot) : 0;
    offsets.push_back(offsets.back() + round_up(bytes, kAlignment));
  }
  char* memory = queue_->allocate(offsets.back());
  arrivals_ = reinterpret_cast<unsigned long long*>(memory);
  fault_ = reinterpret_cast<lf::Fault*>(arrivals_ + 1);
  arrays_ = own_;
  for (size_t i = 0; i < own_.size(); ++i) {
    if (const Slot& slot = schedule_.slots[i]; needs_memory(slot)) {
      const int64_t row = is_shared(schedule_.loop, slot) ? 0 : bytes_of(slot);
      own_[i] = {memory + offsets[i], is_per_step(slot) ? row * rows_ : 0, row};
      // Backward meets tensors in reverse. Products stack only if working memory runs that way too.
      arrays_[i] = backward_ ? reversed(own_[i], chunk_steps_ + 1) : own_[i];
    }
  }
}

void Execution::clear_totals() {
  if (module_.code().may_fault) {
    clear(fault_, sizeof(lf::Fault));
  }
  for (size_t i = 0; i < arrays_.size(); ++i) {
    if (const Slot& slot = schedule_.slots[i]; has_copy_per_row(slot)) {
      clear(arrays_[i].data, rows_ * bytes_of(slot));
    } else if (slot.storage == Storage::Partial) {
      arrays_[i] = {arrays_[slot.link].data, 0, 0};
      clear(arrays_[i].data, bytes_of(slot));
    }
  }
}

void Execution::bind_ports(Level level, int64_t first, int64_t steps) {
  for (const int i : module_.code().slots) {
    const Slot& slot = schedule_.slots[i];
    if (!is_port(slot) || port_of(schedule_.loop, slot).level != level) {
      continue;
    }
    const lf::Array array = is_staged(slot) ? own_[i] : layout_of(ports_, slot).from(first, 0);
    arrays_[i] = backward_ ? reversed(array, steps) : array;
    if (is_staged(slot) && slot.storage == Storage::Input) {
      transfer(i, first, steps, rows_of(slot));
    }
  }
}

void Execution::flush_outputs(Level level, int64_t first, int64_t steps) const {
  for (const int i : module_.code().slots) {
    const Slot& slot = schedule_.slots[i];
    if (slot.storage == Storage::Output && port_of(schedule_.loop, slot).level == level &&
        is_staged(slot) && layout_of(ports_, slot).data != nullptr) {
      transfer(i, first, steps, layout_of(ports_, slot).row != 0 ? rows_ : 1);
    }
  }
}

/// Copies a staged input to working memory, or a staged output from it.
void Execution::transfer(int slot, int64_t first, int64_t steps, int64_t rows) const {
  const Slot& port = schedule_.slots[slot];
  const Layout& layout = layout_of(ports_, port);
  const Shape& shape = schedule_.loop.graph[port_of(schedule_.loop, port).node].shape;
  const lf::Array tensor = layout.from(first, 0);
  const lf::Array& own = own_[slot];
  const bool is_input = port.storage == Storage::Input;
  lf::Copy copy{.to = is_input ? own.data : tensor.data,
                .from = is_input ? tensor.data : own.data,
                .elements = 1,
                .element_bytes = static_cast<int>(size_of(port.dtype))};
  const auto add_axis = [&](int64_t extent, int64_t in_own, int64_t in_tensor) {
    if (extent == 1) {
      return;
    }
    if (copy.rank == lf::kMostCopyAxes) {
      throw BuildError("a strided tensor has too many axes for a GPU kernel. Make it contiguous.");
    }
    copy.axes[copy.rank++] = {extent, is_input ? in_own : in_tensor, is_input ? in_tensor : in_own};
    copy.elements *= extent;
  };
  for (int axis = count_of(shape) - 1; axis >= 0; --axis) {
    const int64_t dense = copy.elements * copy.element_bytes;
    add_axis(shape[axis], dense, layout.strides.empty() ? dense : layout.strides[axis]);
  }
  add_axis(rows, own.row, tensor.row);
  add_axis(steps, own.step, tensor.step);
  module_.launch(copy, *queue_);
}

void Execution::run(const std::vector<DeviceTask>& tasks, lf::Range steps, int64_t rows) const {
  for (const DeviceTask& task : tasks) {
    module_.launch(task, {{steps, {0, rows}}, fault_, arrivals_}, arrays_, *queue_);
  }
}

void Execution::copy(char* to, const char* from, int64_t bytes) const {
  device_.check(
      device_.driver().cuMemcpyDtoDAsync_v2(address(to), address(from), bytes, queue_->stream),
      "copy memory");
}

void Execution::clear(void* data, int64_t bytes) const {
  device_.check(device_.driver().cuMemsetD8Async(address(data), 0, bytes, queue_->stream),
                "clear memory");
}

void Execution::run_chunk(int64_t steps) const {
  const DeviceCode& code = module_.code();
  run(code.in(Phase::Ahead), {0, steps}, rows_);
  if (module_.cooperates(rows_)) {
    clear(arrivals_, sizeof(*arrivals_));
    module_.launch(*code.cooperative, {{{0, steps}, {0, rows_}}, fault_, arrivals_}, arrays_,
                   *queue_);
  } else if (module_.launches_each_step(rows_)) {
    for (int64_t t = 0; t < steps; ++t) {
      run(code.in(Phase::Step), {t, t + 1}, rows_);
    }
  } else {
    run(code.in(Phase::Step), {0, steps}, rows_);
  }
  run(code.in(Phase::Behind), {0, steps}, rows_);
  for (const int i : code.slots) {
    if (const Slot& slot = schedule_.slots[i]; slot.storage == Storage::Carry) {
      copy(arrays_[i].data, arrays_[i].at<char>(steps, 0), rows_ * bytes_of(slot));
    }
  }
}

void Execution::replay_chunk() {
  if (!replay_) {
    replay_.emplace(device_, *queue_, [&](const Queue& capturing) {
      const Queue* lent = std::exchange(queue_, &capturing);
      run_chunk(chunk_steps_);
      queue_ = lent;
    });
  }
  replay_->launch();
}

void Execution::advance(int64_t first, int64_t last) {
  for (int64_t done = 0; done < last - first; done += chunk_steps_) {
    const int64_t steps = std::min(chunk_steps_, last - first - done);
    const int64_t start = backward_ ? last - done - steps : first + done;
    bind_ports(Level::Step, start, steps);
    if (replays_ && steps == chunk_steps_) {
      replay_chunk();
    } else {
      run_chunk(steps);
    }
    flush_outputs(Level::Step, start, steps);
  }
}

void Execution::finish() {
  const DeviceCode& code = module_.code();
  run(code.in(Phase::End), kOnce, rows_);
  flush_outputs(Level::Row, 0, 1);
  run(code.row_sums, kOnce, rows_);
  run(code.in(Phase::Finish), kOnce, 1);
  flush_outputs(Level::Shared, 0, 1);
  if (!code.may_fault) {
    return;
  }
  const DriverApi& driver = device_.driver();
  lf::Fault fault = lf::Fault::None;
  device_.check(driver.cuMemcpyDtoHAsync_v2(&fault, address(fault_), sizeof(fault), queue_->stream),
                "read memory");
  device_.check(driver.cuStreamSynchronize(queue_->stream), "finish a kernel");
  if (fault != lf::Fault::None) {
    throw KernelFault(fault);
  }
}

void Execution::save_carries(char* checkpoint) const {
  for (const int i : module_.code().slots) {
    if (const Slot& slot = schedule_.slots[i]; slot.storage == Storage::Carry) {
      copy(checkpoint, arrays_[i].data, rows_ * bytes_of(slot));
      checkpoint += rows_ * bytes_of(slot);
    }
  }
}

void Execution::load_carries(const char* checkpoint) const {
  for (const int i : module_.code().slots) {
    if (const Slot& slot = schedule_.slots[i]; slot.storage == Storage::Carry) {
      copy(arrays_[i].data, checkpoint, rows_ * bytes_of(slot));
      checkpoint += rows_ * bytes_of(slot);
    }
  }
}

}  // namespace loopfuse::cuda
