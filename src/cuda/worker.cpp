#include "cuda/worker.h"

#include <algorithm>

#include "ir/error.h"

namespace loopfuse::cuda {
namespace {

constexpr int64_t kAlignment = 256;  // what cuBLAS's fastest kernels want

}  // namespace

GpuWorker::GpuWorker(const Schedule& schedule, const Module& module, const Assignment& assignment)
    : Worker(schedule, assignment),
      module_(module),
      plan_(module.plan()),
      device_(module.device()),
      scope_(device_),
      queue_(assignment.resources.queue) {
  if (plan_.may_fault && device_.is_capturing(queue_.stream)) {
    throw NotCapturable();
  }
  rows_ = partition_.rows;
  allocate();
  bind_ports(Level::Shared, 0, 1);
  clear_totals();
  module_.launch(plan_.in(Phase::Setup), arguments(1, 1));
}

/// One copy of a batch-first tensor costs far less than a call of cuBLAS for each step.
bool GpuWorker::is_staged(size_t index) const {
  const Layout& tensor = layout_of(ports_, slots_[index]);
  const int64_t row = bytes_of(slots_[index]);
  const bool has_gaps = tensor.step != row * rows_ || (rows_ > 1 && tensor.row != row);
  return (has_gaps && plan_.stacked_ports.contains(index)) || holds_sizes(index) ||
         Worker::is_staged(index);
}

bool GpuWorker::needs_memory(size_t index) const {
  const Slot& slot = slots_[index];
  if (slot.storage == Storage::Partial) {
    return has_copy_per_row(slot);
  }
  return slot.used && (!is_port(slot) || is_staged(index));
}

/// Rows and steps follow each other with no gaps, so that cuBLAS can take them as one matrix.
void GpuWorker::allocate() {
  const Loop& loop = schedule_.loop;
  int64_t step_bytes = 1;
  for (size_t i = 0; i < slots_.size(); ++i) {
    step_bytes += needs_memory(i) && is_per_step(loop, slots_[i]) ? bytes_of(slots_[i]) * rows_ : 0;
  }
  partition_.chunk_steps =
      std::clamp<int64_t>(queue_.chunk_bytes / step_bytes, 1, partition_.chunk_steps);

  // The fault and the counts of the barriers come first.
  const int64_t arrival_bytes = device_.limits().processors * sizeof(lf::Arrivals);
  Ints offsets{kAlignment + round_up(arrival_bytes, kAlignment)};
  for (size_t i = 0; i < slots_.size(); ++i) {
    const int64_t entries = is_per_step(loop, slots_[i]) ? partition_.chunk_steps + 1 : 1;
    const int64_t rows = is_shared(loop, slots_[i]) ? 1 : rows_;
    const int64_t bytes = needs_memory(i) ? entries * rows * bytes_of(slots_[i]) : 0;
    offsets.push_back(offsets.back() + round_up(bytes, kAlignment));
  }
  char* memory = queue_.allocate(offsets.back());
  fault_ = reinterpret_cast<lf::Fault*>(memory);
  arrivals_ = reinterpret_cast<lf::Arrivals*>(memory + kAlignment);
  arrays_ = own_;
  for (size_t i = 0; i < own_.size(); ++i) {
    if (const Slot& slot = slots_[i]; needs_memory(i)) {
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
    if (const Slot& slot = slots_[i]; has_copy_per_row(slot)) {
      module_.clear(arrays_[i].data, rows_ * bytes_of(slot), queue_);
    } else if (slot.storage == Storage::Partial) {
      arrays_[i] = {arrays_[slot.link].data, 0, 0};
      module_.clear(arrays_[i].data, bytes_of(slot), queue_);
    }
  }
}

void GpuWorker::upload(const StridedCopy& sizes) const {
  const StridedCopy::Axis& steps = sizes.axes[0];
  const StridedCopy::Axis& rows = sizes.axes[1];
  for (int64_t first = 0; first < steps.extent; first += lf::kMostUploaded) {
    lf::Upload parameter{.to = {sizes.to + first * steps.to, steps.to, rows.to},
                         .steps = std::min<int64_t>(steps.extent - first, lf::kMostUploaded),
                         .rows = rows.extent};
    for (int64_t t = 0; t < parameter.steps; ++t) {
      parameter.values[t] =
          *reinterpret_cast<const int64_t*>(sizes.from + (first + t) * steps.from);
    }
    module_.launch(parameter, queue_);
  }
}

void GpuWorker::perform(const StridedCopy& copy) const {
  if (copy.is_of_sizes) {
    upload(copy);
    return;
  }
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

Arguments GpuWorker::arguments(int64_t steps, int64_t rows) {
  const lf::Part part{.steps = {0, steps}, .rows = {0, rows}};
  const auto call = [this](int number, lf::Range range) {
    call_host(number, {range.first, range.last});
  };
  return {{part, fault_, arrivals_}, arrays_, resize_, queue_, call};
}

void GpuWorker::run_for_rows(Phase phase) { module_.launch(plan_.in(phase), arguments(1, rows_)); }

void GpuWorker::run_chunk(int64_t steps) {
  const Arguments chunk = arguments(steps, rows_);
  module_.launch(plan_.in(Phase::Ahead), chunk);
  module_.launch_recurrence(chunk);
  module_.launch(plan_.in(Phase::Behind), chunk);
  for (const int i : plan_.slots) {
    if (const Slot& slot = slots_[i]; slot.storage == Storage::Carry) {
      const Address last = address(arrays_[i].at<char>(steps, 0));
      device_.check(device_.driver().cuMemcpyDtoDAsync_v2(address(arrays_[i].data), last,
                                                          rows_ * bytes_of(slot), queue_.stream),
                    "copy memory");
    }
  }
}

void GpuWorker::finish() {
  module_.launch(plan_.row_sums, arguments(1, rows_));
  module_.launch(plan_.in(Phase::Finish), arguments(1, 1));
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
