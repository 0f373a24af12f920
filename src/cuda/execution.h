#pragma once

#include "cuda/module.h"
#include "cuda/replay.h"
#include "runtime/ports.h"

namespace loopfuse::cuda {

/// One execution of a module, for all rows at once: it queues set-up on construction, then steps,
/// then `finish`. The device must be current throughout.
class Execution {
 public:
  /// No call of `advance` may take more than `most_steps`.
  Execution(const Module& module, Ports ports, int64_t most_steps, int64_t rows, bool backward,
            const Queue& queue);

  /// Runs the steps from `first` up to `last`; a backward run takes them in reverse.
  void advance(int64_t first, int64_t last);
  /// Waits for the device only if the loop checks indices or divisors. Throws KernelFault.
  void finish();

  /// Copy the carries of all rows to or from a checkpoint.
  void save_carries(char* checkpoint) const;
  void load_carries(const char* checkpoint) const;

  Ports& ports() { return ports_; }

 private:
  [[nodiscard]] bool is_staged(const Slot& slot) const;
  [[nodiscard]] bool needs_memory(const Slot& slot) const;
  [[nodiscard]] bool is_per_step(const Slot& slot) const;
  [[nodiscard]] int64_t rows_of(const Slot& slot) const;
  void allocate(int64_t most_steps);
  void clear_totals();
  void bind_ports(Level level, int64_t first, int64_t steps);
  void flush_outputs(Level level, int64_t first, int64_t steps) const;
  void transfer(int slot, int64_t first, int64_t steps, int64_t rows) const;
  void run_chunk(int64_t steps) const;
  void replay_chunk();
  void run(const std::vector<DeviceTask>& tasks, lf::Range steps, int64_t rows) const;
  void copy(char* to, const char* from, int64_t bytes) const;
  void clear(void* data, int64_t bytes) const;

  const Module& module_;
  const Schedule& schedule_;
  const Device& device_;
  const Queue* queue_;  // the front end's, except while a graph is captured
  Ports ports_;
  int64_t rows_;
  bool backward_;
  bool replays_;  // whether whole chunks run as a CUDA graph
  std::optional<Replay> replay_;
  int64_t chunk_steps_ = 1;
  std::vector<lf::Array> own_;     // working memory for each slot
  std::vector<lf::Array> arrays_;  // what kernels see: that, or a tensor
  unsigned long long* arrivals_ = nullptr;
  lf::Fault* fault_ = nullptr;
};

}  // namespace loopfuse::cuda
