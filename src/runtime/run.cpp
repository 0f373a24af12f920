#include "runtime/run.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

namespace loopfuse {
namespace {

constexpr int64_t kLeader = -1;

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

lf::Share share_for(lf::Member member) {
  struct Workspace {
    Scratch::Block scratch{
        {static_cast<char*>(std::aligned_alloc(kCacheLine, lf::kProductScratchBytes)), {}}};
    bool backwards = false;
  };
  thread_local Workspace workspace;
  workspace.backwards = !workspace.backwards;
  return {member, workspace.scratch.memory.get(), workspace.backwards};
}

/// Calls `task` for as many members of the team as the work, in multiply-adds, is worth waking.
template <class Task>
void divide(const lf::Frame& frame, int64_t work, Task task) {
  const auto* team = static_cast<const Host*>(frame.team);
  const int64_t members = std::clamp<int64_t>(work / kOperationsPerMember, 1, team->threads);
  if (members == 1) {
    task({0, 1});
    return;
  }
  const bool flushes = FlushDenormals::is_on();
  team->for_each(members, [&](int64_t member) {
    const FlushDenormals flush(flushes);
    task({member, members});
  });
}

void multiply(const lf::Frame& frame, const lf::Product& product, lf::Steps steps) {
  constexpr int64_t kRowsPerLoad = 4;           // fewer rows take as long, waiting for the weights
  constexpr int64_t kSmallestShared = 1 << 13;  // weights; with fewer, moving data takes longer
  static lf::ProductKernel* const kernel = host_target().products;
  const int64_t rows =
      std::max<int64_t>(frame.rows * (steps.last - steps.first) * product.m, kRowsPerLoad);
  const int64_t size = product.batch * product.m * product.n * product.k;
  divide(frame, size < kSmallestShared ? 0 : rows * product.batch * product.n * product.k,
         [&](lf::Member member) { kernel(frame, product, steps, share_for(member)); });
}

/// Gradients that vanish over many steps would fill the products with denormal numbers.
void multiply_gradients(const lf::Frame& frame, const lf::Product& product, lf::Steps steps) {
  const FlushDenormals flush;
  multiply(frame, product, steps);
}

void share(const lf::Frame& frame, void (*nest)(const lf::Frame&, lf::Steps, lf::Member),
           lf::Steps steps, lf::Index work) {
  divide(frame, frame.rows * (steps.last - steps.first) * work,
         [&](lf::Member member) { nest(frame, steps, member); });
}

}  // namespace

KernelFault::KernelFault(lf::Fault fault)
    : std::runtime_error(fault == lf::Fault::IndexOutOfRange ? "index out of range in a fused loop"
                                                             : "ZeroDivisionError in a fused loop"),
      fault_(fault) {}

bool Watch::should_stop() {
  using namespace std::chrono_literals;
  if (host_.interrupted && !stopped_ && std::this_thread::get_id() == owner_) {
    if (const auto now = std::chrono::steady_clock::now(); now - asked_ > 100ms) {
      asked_ = now;
      stopped_ = host_.interrupted();
    }
  }
  return stopped_;
}

void Watch::throw_if_stopped() const {
  if (stopped_) {
    throw Interrupted();
  }
}

Worker::Worker(const Run& run, int64_t index) : run_(&run), ports_(run.ports_) {
  const Schedule& schedule = run.schedule_;
  const Partition& partition = run.partition_;
  own_.resize(schedule.slots.size());
  std::vector<int64_t> offsets(own_.size(), -1);
  int64_t bytes = 0;
  for (size_t i = 0; i < own_.size(); ++i) {
    const Slot& slot = schedule.slots[i];
    if (!slot.used || is_shared(schedule.loop, slot) != (index == kLeader) ||
        (is_port(slot) && !is_staged(slot))) {
      continue;
    }
    int64_t size = bytes_of(slot);
    if (slot.storage == Storage::Partial) {
      if (index == 0 && !slot.by_terms) {
        own_[i] = run.leader_->arrays_[slot.link];  // the first worker adds straight into the total
        continue;
      }
      size = partial_bytes(slot);
    } else if (index != kLeader) {
      const bool per_step = is_port(slot) ? port_of(schedule.loop, slot).level == Level::Step
                                          : slot.storage != Storage::Row;
      own_[i].row = row_pitch(slot);
      size = own_[i].row * partition.block_rows;
      own_[i].step = per_step ? size : 0;
      size *= per_step ? partition.chunk_steps + 1 : 1;
    }
    offsets[i] = bytes;
    bytes += round_up(size, kCacheLine);
  }
  memory_ = Scratch(bytes);
  for (size_t i = 0; i < own_.size(); ++i) {
    if (offsets[i] >= 0) {
      own_[i].data = memory_.data() + offsets[i];
    } else if (index != kLeader && is_shared(schedule.loop, schedule.slots[i])) {
      own_[i] = run.leader_->arrays_[i];
    }
  }
  arrays_ = own_;
}

bool Worker::is_staged(const Slot& slot) const {
  return needs_staging(run_->schedule_.loop, ports_, slot, run_->partition_.rows);
}

void Worker::bind_ports(Level level, int64_t first, int64_t steps) {
  const Schedule& schedule = run_->schedule_;
  for (size_t i = 0; i < arrays_.size(); ++i) {
    const Slot& slot = schedule.slots[i];
    if (!slot.used || !is_port(slot) || port_of(schedule.loop, slot).level != level) {
      continue;
    }
    const Layout& layout = layout_of(ports_, slot);
    arrays_[i] = is_staged(slot) ? own_[i] : layout.from(first, first_row_);
    if (is_staged(slot) && slot.storage == Storage::Input) {
      const Node& node = schedule.loop.graph[port_of(schedule.loop, slot).node];
      copy_rows(own_[i], {}, layout.from(first, first_row_), layout.strides, node, steps, rows_);
    }
    if (run_->backward_) {
      arrays_[i].data += (steps - 1) * arrays_[i].step;
      arrays_[i].step = -arrays_[i].step;
    }
  }
}

void Worker::flush_outputs(Level level, int64_t first, int64_t steps) const {
  const Schedule& schedule = run_->schedule_;
  for (size_t i = 0; i < arrays_.size(); ++i) {
    const Slot& slot = schedule.slots[i];
    if (slot.storage != Storage::Output || port_of(schedule.loop, slot).level != level ||
        !is_staged(slot)) {
      continue;
    }
    const Layout& layout = layout_of(ports_, slot);
    const int64_t rows = layout.row != 0 ? rows_ : static_cast<int64_t>(first_row_ == 0);
    if (layout.data != nullptr) {
      const Node& node = schedule.loop.graph[port_of(schedule.loop, slot).node];
      copy_rows(layout.from(first, first_row_), layout.strides, own_[i], {}, node, steps, rows);
    }
  }
}

void Worker::call(void (*entry)(const lf::Frame&), int64_t steps) {
  const Host* team = this == &*run_->leader_ ? &run_->host_ : &run_->team_;
  const FlushDenormals flush(run_->flushes_);
  entry({arrays_.data(), steps, rows_, &fault_, run_->backward_ ? multiply_gradients : multiply,
         share, team});
}

void Worker::begin(int64_t first_row, int64_t rows) {
  first_row_ = first_row;
  rows_ = rows;
  for (size_t i = 0; i < own_.size() && !started_; ++i) {
    if (const Slot& slot = run_->schedule_.slots[i]; slot.storage == Storage::Partial) {
      std::memset(own_[i].data, 0, partial_bytes(slot));
    }
  }
  started_ = true;
  bind_ports(Level::Row, 0, 1);
  call(run_->entries_.begin, 1);
}

void Worker::advance(int64_t first, int64_t last) {
  while (first < last && !run_->watch_.should_stop()) {
    const int64_t steps = std::min(run_->partition_.chunk_steps, last - first);
    const int64_t start = run_->backward_ ? last - steps : first;
    bind_ports(Level::Step, start, steps);
    call(run_->entries_.steps, steps);
    flush_outputs(Level::Step, start, steps);
    close_chunk(steps);
    if (run_->backward_) {
      flush_carried_gradients(steps);
      last -= steps;
    } else {
      first += steps;
    }
  }
}

/// Moves each carry back to the start of its array, and now and then banks the running sums: two
/// levels of addition round far less than one long chain.
void Worker::close_chunk(int64_t steps) {
  constexpr int64_t kTermsPerBank = 64;
  unbanked_terms_ += steps * rows_;
  const bool banks = unbanked_terms_ >= kTermsPerBank;
  unbanked_terms_ = banks ? 0 : unbanked_terms_;
  for (size_t i = 0; i < own_.size(); ++i) {
    const Slot& slot = run_->schedule_.slots[i];
    lf::Array& array = own_[i];
    if (slot.storage == Storage::Carry && run_->partition_.chunk_steps == 1) {
      arrays_[i] = array = {array.data + array.step, -array.step, array.row};  // they trade places
    } else if (slot.storage == Storage::Carry) {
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
void Worker::flush_carried_gradients(int64_t steps) {
  constexpr int64_t kStepsPerFlush = 128;  // so that this scalar pass costs next to nothing
  unflushed_steps_ += steps;
  if (unflushed_steps_ < kStepsPerFlush) {
    return;
  }
  unflushed_steps_ = 0;
  for (size_t i = 0; i < own_.size(); ++i) {
    const Slot& slot = run_->schedule_.slots[i];
    const auto flush =
        slot.dtype == DType::Float32 ? flush_elements<float> : flush_elements<double>;
    for (int64_t row = 0; row < rows_ && slot.storage == Storage::Carry && is_float(slot.dtype);
         ++row) {
      flush(own_[i].at<char>(0, row), slot.elements);
    }
  }
}

void Worker::end() {
  call(run_->entries_.end, 1);
  flush_outputs(Level::Row, 0, 1);
}

void Worker::save_carries(char* rows) const {
  for (int64_t row = 0; row < rows_; ++row) {
    for (size_t i = 0; i < own_.size(); ++i) {
      if (const Slot& slot = run_->schedule_.slots[i]; slot.storage == Storage::Carry) {
        rows = std::copy_n(own_[i].at<char>(0, row), bytes_of(slot), rows);
      }
    }
  }
}

void Worker::load_carries(const char* rows) const {
  for (int64_t row = 0; row < rows_; ++row) {
    for (size_t i = 0; i < own_.size(); ++i) {
      if (const Slot& slot = run_->schedule_.slots[i]; slot.storage == Storage::Carry) {
        std::copy_n(rows, bytes_of(slot), own_[i].at<char>(0, row));
        rows += bytes_of(slot);
      }
    }
  }
}

Run::Run(const Kernel& kernel, Ports ports, const Partition& partition, bool backward,
         const Host& host, Watch& watch)
    : schedule_(kernel.schedule()),
      entries_(kernel.entries()),
      ports_(std::move(ports)),
      partition_(partition),
      backward_(backward),
      host_(host),
      watch_(watch),
      team_{host.parallel_for, partition.team} {
  Worker& leader = leader_.emplace(*this, kLeader);
  leader.bind_ports(Level::Shared, 0, 1);
  leader.call(entries_.setup, 1);
  workers_.reserve(partition.workers);
  for (int64_t index = 0; index < partition.workers; ++index) {
    workers_.emplace_back(*this, index);
  }
}

void Run::finish() {
  constexpr int64_t kElementsPerThread = 1 << 15;
  watch_.throw_if_stopped();
  Worker& leader = leader_.value();
  for (size_t i = 0; i < schedule_.slots.size(); ++i) {
    const Slot& slot = schedule_.slots[i];
    if (slot.storage != Storage::Partial) {
      continue;
    }
    char* total = leader.arrays_[slot.link].data;
    if (slot.by_terms) {
      std::memset(total, 0, bytes_of(slot));
    }
    const int64_t parts = std::clamp<int64_t>(slot.elements / kElementsPerThread, 1, host_.threads);
    host_.for_each(parts, [&](int64_t part) {
      const int64_t first = slot.elements * part / parts;
      const int64_t last = slot.elements * (part + 1) / parts;
      for (const Worker& worker : workers_) {
        if (worker.own_[i].data != total) {
          add_into(total, slot.dtype, worker.own_[i].data, slot.dtype, first, last);
        }
        if (slot.by_terms) {
          add_into(total, slot.dtype, worker.own_[i].data + bank_offset(slot), DType::Float64,
                   first, last);
        }
      }
    });
  }
  leader.call(entries_.finish, 1);
  leader.flush_outputs(Level::Shared, 0, 1);
  lf::Fault fault = leader.fault_;
  for (const Worker& worker : workers_) {
    fault = std::max(fault, worker.fault_);
  }
  if (fault != lf::Fault::None) {
    throw KernelFault(fault);
  }
}

int64_t carry_bytes(const Kernel& kernel) {
  int64_t bytes = 0;
  for (const Slot& slot : kernel.schedule().slots) {
    bytes += slot.storage == Storage::Carry ? bytes_of(slot) : 0;
  }
  return bytes;
}

}  // namespace loopfuse
