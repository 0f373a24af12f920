#pragma once

#include <atomic>
#include <chrono>
#include <optional>
#include <thread>

#include "runtime/host.h"
#include "runtime/layout.h"
#include "runtime/memory.h"
#include "runtime/partition.h"
#include "runtime/ports.h"
#include "runtime/target.h"

namespace loopfuse {

/// A kernel met a value that PyTorch would have raised an error for.
class KernelFault : public std::runtime_error {
 public:
  explicit KernelFault(lf::Fault fault);
  [[nodiscard]] lf::Fault fault() const { return fault_; }

 private:
  lf::Fault fault_;
};

/// Lets the front end stop a long run.
class Watch {
 public:
  explicit Watch(const Host& host) : host_(host) {}
  /// Any thread may ask; the one that started the run consults the front end.
  bool should_stop();
  void throw_if_stopped() const;

 private:
  const Host& host_;
  std::thread::id owner_ = std::this_thread::get_id();
  std::chrono::steady_clock::time_point asked_ = std::chrono::steady_clock::now();
  std::atomic<bool> stopped_ = false;
};

class Run;

/// The working memory with which one thread takes blocks of rows through the steps.
class Worker {
 public:
  Worker(const Run& run, int64_t index);

  void begin(int64_t first_row, int64_t rows);
  /// Runs the steps from `first` up to `last`; a backward run takes them in reverse.
  void advance(int64_t first, int64_t last);
  void end();

  /// Copy this block's carries to or from rows of `carry_bytes(kernel)`.
  void save_carries(char* rows) const;
  void load_carries(const char* rows) const;

  Ports& ports() { return ports_; }

 private:
  friend class Run;

  [[nodiscard]] bool is_staged(const Slot& slot) const;
  void bind_ports(Level level, int64_t first, int64_t steps);
  void flush_outputs(Level level, int64_t first, int64_t steps) const;
  void close_chunk(int64_t steps);
  void flush_carried_gradients(int64_t steps);
  void call(void (*entry)(const lf::Frame&), int64_t steps);

  const Run* run_;
  Ports ports_;
  Scratch memory_;
  std::vector<lf::Array> own_;     // this worker's memory for each slot
  std::vector<lf::Array> arrays_;  // what the kernel sees: that, or a tensor
  int64_t first_row_ = 0;
  int64_t rows_ = 1;
  int64_t unbanked_terms_ = 0;
  int64_t unflushed_steps_ = 0;
  bool started_ = false;
  lf::Fault fault_ = lf::Fault::None;
};

/// One execution of a kernel: set-up on construction, then the workers, then `finish`.
class Run {
 public:
  Run(const Kernel& kernel, Ports ports, const Partition& partition, bool backward,
      const Host& host, Watch& watch);

  Worker& worker(int64_t index) { return workers_[index]; }
  /// Adds up the workers' totals and writes the outputs that depend on them.
  void finish();

 private:
  friend class Worker;

  const Schedule& schedule_;
  const lf::Entries& entries_;
  Ports ports_;
  Partition partition_;
  bool backward_;
  bool flushes_ = FlushDenormals::is_on();  // on the thread that asked for the run
  const Host& host_;
  Watch& watch_;
  Host team_;  // the threads that share a task during the steps
  std::vector<Worker> workers_;
  std::optional<Worker> leader_;  // owns the shared slots, and runs set-up and finish
};

/// The size of all carries of one row.
int64_t carry_bytes(const Kernel& kernel);

}  // namespace loopfuse
