#include "cpu/worker.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

#include "cpu/sort.h"
#include "cpu/team.h"
#include "toolchain/target.h"

namespace loopfuse::cpu {
namespace {

/// Rows a power of two apart would compete for the same few lines of the cache.
int64_t row_pitch(const Slot& slot) {
  const int64_t bytes = bytes_of(slot);
  if (bytes < kCacheLine) {
    return bytes;
  }
  const int64_t pitch = round_up(bytes, kCacheLine);
  return pitch % 512 == 0 ? pitch + kCacheLine : pitch;
}

/// A sum that takes one term at a time is followed by its bank, in float64.
int64_t bank_offset(const Slot& slot) { return round_up(bytes_of(slot), kCacheLine); }

int64_t partial_bytes(const Slot& slot) {
  return slot.by_terms ? bank_offset(slot) + slot.elements * size_of(DType::Float64)
                       : bytes_of(slot);
}

template <class To, class From>
void add_elements(char* total, const char* term, int64_t first, int64_t last) {
  constexpr int64_t kGroup = 16;  // a fixed count lets -O2 use vectors
  To* __restrict to = reinterpret_cast<To*>(total);
  const From* __restrict from = reinterpret_cast<const From*>(term);
  for (; first + kGroup <= last; first += kGroup) {
    for (int64_t i = 0; i < kGroup; ++i) {
      to[first + i] += static_cast<To>(from[first + i]);
    }
  }
  for (; first < last; ++first) {
    to[first] += static_cast<To>(from[first]);
  }
}

void add_into(char* total, DType to, const char* term, DType from, int64_t first, int64_t last) {
  constexpr decltype(&add_elements<float, float>) kByTypes[2][2] = {
      {add_elements<float, float>, add_elements<float, double>},
      {add_elements<double, float>, add_elements<double, double>}};
  kByTypes[to == DType::Float64 ? 1 : 0][from == DType::Float64 ? 1 : 0](total, term, first, last);
}

template <class T>
void flush_elements(char* data, int64_t count) {
  for (T& element : std::span(reinterpret_cast<T*>(data), count)) {
    element = std::abs(element) < std::numeric_limits<T>::min() ? 0 : element;
  }
}

}  // namespace

CpuWorker::CpuWorker(const Schedule& schedule, const lf::Entries& entries,
                     const Assignment& assignment, const CpuWorker* leader, bool is_first)
    : Worker(schedule, assignment),
      entries_(entries),
      team_{assignment.resources.threads.parallel_for,
            leader == nullptr ? assignment.resources.threads.count : partition_.team},
      flushes_(FlushDenormals::is_on()) {
  allocate(leader, is_first);
  arrays_ = own_;
}

void CpuWorker::allocate(const CpuWorker* leader, bool is_first) {
  const bool is_leader = leader == nullptr;
  std::vector<std::pair<size_t, int64_t>> offsets;
  int64_t bytes = 0;
  for (size_t i = 0; i < own_.size(); ++i) {
    const Slot& slot = slots_[i];
    if (is_shared(schedule_.loop, slot) != is_leader) {
      own_[i] = is_leader ? lf::Array{} : leader->arrays_[i];
      continue;
    }
    if (!slot.used || (is_port(slot) && !is_staged(i) && !may_be_padded(i))) {
      continue;
    }
    int64_t size = bytes_of(slot);
    if (slot.storage == Storage::Partial) {
      if (is_first && !slot.by_terms) {
        own_[i] = leader->arrays_[slot.link];  // the first worker adds straight into the total
        continue;
      }
      size = partial_bytes(slot);
    } else if (!is_leader) {
      const bool per_step = is_per_step(schedule_.loop, slot);
      own_[i].row = row_pitch(slot);
      size = own_[i].row * partition_.block_rows;
      own_[i].step = per_step ? size : 0;
      size *= per_step ? partition_.chunk_steps + 1 : 1;
    }
    offsets.emplace_back(i, bytes);
    bytes += round_up(size, kCacheLine);
  }
  memory_ = Scratch(bytes);
  for (const auto& [slot, offset] : offsets) {
    own_[slot].data = memory_.data() + offset;
  }
}

void CpuWorker::call(void (*entry)(const lf::Frame&), int64_t steps) {
  const FlushDenormals flush(flushes_);
  entry({arrays_.data(), steps, rows_, &fault_, is_backward_ ? multiply_gradients : multiply, share,
         &team_, sort, call_host_from_kernel, this, lanes_});
  if (host_error_) {
    std::rethrow_exception(host_error_);  // a loop with host calls has only the calling thread
  }
}

void CpuWorker::call_host_from_kernel(const lf::Frame& frame, int number, lf::Steps steps) {
  CpuWorker& worker = *static_cast<CpuWorker*>(frame.worker);
  try {
    if (!worker.host_error_) {
      worker.call_host(number, steps);
    }
  } catch (...) {
    worker.host_error_ = std::current_exception();
  }
}

void CpuWorker::set_up() {
  bind_ports(Level::Shared, 0, 1);
  call(entries_.setup, 1);
}

void CpuWorker::run_for_rows(Phase phase) {
  for (size_t i = 0; i < own_.size() && !has_started_; ++i) {
    if (const Slot& slot = slots_[i]; slot.storage == Storage::Partial) {
      std::memset(own_[i].data, 0, partial_bytes(slot));
    }
  }
  has_started_ = true;
  call(phase == Phase::Begin ? entries_.begin : entries_.end, 1);
}

void CpuWorker::run_chunk(int64_t steps) {
  call(entries_.steps, steps);
  close_chunk(steps);
  if (is_backward_) {
    flush_carried_gradients(steps);
  }
}

/// Moves each carry back to the start of its array, and now and then banks the running sums: two
/// levels of addition round far less than one long chain.
void CpuWorker::close_chunk(int64_t steps) {
  constexpr int64_t kTermsPerBank = 64;  // costs a sum at most six bits, and banking is rare
  unbanked_terms_ += steps * rows_;
  const bool banks = unbanked_terms_ >= kTermsPerBank;
  unbanked_terms_ = banks ? 0 : unbanked_terms_;
  for (size_t i = 0; i < own_.size(); ++i) {
    const Slot& slot = slots_[i];
    const lf::Array& array = own_[i];
    if (slot.storage == Storage::Carry && !slot.is_kept_once) {
      std::memcpy(array.data, array.data + steps * array.step, rows_ * array.row);
    } else if (slot.by_terms && banks) {
      add_into(array.data + bank_offset(slot), DType::Float64, array.data, slot.dtype, 0,
               slot.elements);
      std::memset(array.data, 0, bytes_of(slot));
    }
  }
}

/// A gradient that decays by less than half at each step would round to the smallest denormal
/// number for ever, and never reach zero.
void CpuWorker::flush_carried_gradients(int64_t steps) {
  constexpr int64_t kStepsPerFlush = 128;  // so that this scalar pass costs next to nothing
  unflushed_steps_ += steps;
  if (unflushed_steps_ < kStepsPerFlush) {
    return;
  }
  unflushed_steps_ = 0;
  for (size_t i = 0; i < own_.size(); ++i) {
    const Slot& slot = slots_[i];
    const auto flush =
        slot.dtype == DType::Float32 ? flush_elements<float> : flush_elements<double>;
    for (int64_t row = 0; row < rows_ && slot.storage == Storage::Carry && is_float(slot.dtype);
         ++row) {
      flush(arrays_[i].at<char>(0, row), slot.elements);
    }
  }
}

void CpuWorker::add_up(size_t partial,
                       const std::vector<std::unique_ptr<CpuWorker>>& workers) const {
  constexpr int64_t kElementsPerThread = 1 << 15;  // PyTorch's grain for elementwise work
  const Slot& slot = slots_[partial];
  char* total = arrays_[slot.link].data;
  if (slot.by_terms) {
    std::memset(total, 0, bytes_of(slot));
  }
  const int64_t parts = std::clamp<int64_t>(slot.elements / kElementsPerThread, 1, team_.count);
  team_.for_each(parts, [&](int64_t part) {
    const int64_t first = slot.elements * part / parts;
    const int64_t last = slot.elements * (part + 1) / parts;
    for (const auto& worker : workers) {
      const char* sum = worker->own_[partial].data;
      if (sum != total) {
        add_into(total, slot.dtype, sum, slot.dtype, first, last);
      }
      if (slot.by_terms) {
        add_into(total, slot.dtype, sum + bank_offset(slot), DType::Float64, first, last);
      }
    }
  });
}

void CpuWorker::finish(const std::vector<std::unique_ptr<CpuWorker>>& workers) {
  for (size_t i = 0; i < slots_.size(); ++i) {
    if (slots_[i].storage == Storage::Partial) {
      add_up(i, workers);
    }
  }
  call(entries_.finish, 1);
  flush_outputs(Level::Shared, 0, 1);
  for (const auto& worker : workers) {
    fault_ = std::max(fault_, worker->fault_);
  }
  if (fault_ != lf::Fault::None) {
    throw KernelFault(fault_);
  }
}

}  // namespace loopfuse::cpu
