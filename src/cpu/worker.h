#pragma once

#include "cpu/memory.h"
#include "runtime/backend.h"

namespace loopfuse::cpu {

/// The working memory with which one thread takes blocks of rows through the steps.
class CpuWorker : public Worker {
 public:
  /// The leader owns the shared slots, and runs set-up and finish. It has no `leader` itself.
  CpuWorker(const Schedule& schedule, const lf::Entries& entries, const Assignment& assignment,
            const CpuWorker* leader, bool is_first);

  // For the leader.
  void set_up();
  void finish(const std::vector<std::unique_ptr<CpuWorker>>& workers);

 private:
  void run_for_rows(Phase phase) override;
  void run_chunk(int64_t steps) override;
  void perform(const StridedCopy& copy) const override { loopfuse::perform(copy); }

  void allocate(const CpuWorker* leader, bool is_first);
  void call(void (*entry)(const lf::Frame&), int64_t steps);
  static void call_host_from_kernel(const lf::Frame& frame, int number, lf::Steps steps);
  void close_chunk(int64_t steps);
  void flush_carried_gradients(int64_t steps);
  void add_up(size_t partial, const std::vector<std::unique_ptr<CpuWorker>>& workers) const;

  const lf::Entries& entries_;
  Threads team_;  // that shares each large task
  bool flushes_;  // denormal numbers, as the thread does that asked for the run
  Scratch memory_;
  int64_t unbanked_terms_ = 0;
  int64_t unflushed_steps_ = 0;
  bool has_started_ = false;
  lf::Fault fault_ = lf::Fault::None;
  std::exception_ptr host_error_;  // which cannot pass through a kernel
};

}  // namespace loopfuse::cpu
