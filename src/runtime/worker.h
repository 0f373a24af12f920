#pragma once

#include <map>

#include "runtime/host_link.h"

namespace loopfuse {

/// How a run is divided. Each worker takes blocks of rows through the whole sequence, a chunk of
/// steps at a time, and never waits for another. With too few rows for that, a single worker
/// leads a team of threads that share each large task.
struct Partition {
  int64_t rows = 1;
  int64_t workers = 1;
  int64_t team = 1;
  int64_t block_rows = 1;
  int64_t chunk_steps = 1;  // at most
  int64_t row_gap = 1;      // between a worker's rows: 1, or `workers` if they take rows in turn
  // If the kernel has lanes across rows, each of these "rows" is a group of the batch's.
  int64_t lanes = 1;
  int64_t last_lanes = 1;  // in use in the last group, which is then a block by itself
};

/// What one run of a kernel is to do.
struct Assignment {
  Ports ports;
  Partition partition;
  bool is_backward;  // then it takes the steps from the last to the first
  const Resources& resources;
  Resizer resize = {};  // to the largest sizes of this run
};

/// Takes a block of rows through the steps. It cuts them into chunks, moves tensors that a kernel
/// cannot use in place, and keeps checkpoints. A back end supplies the memory and the arithmetic.
class Worker {
 public:
  virtual ~Worker() = default;

  void begin(int64_t first_row, int64_t rows);
  /// Runs the steps from `first` up to `last`, until `should_stop` says so.
  void advance(int64_t first, int64_t last, const std::function<bool()>& should_stop);
  void end();

  /// Copy the carries to or from one entry of `checkpoints`, which has a layout for each.
  void save_carries(const std::vector<Layout>& checkpoints, int64_t entry) const;
  void load_carries(const std::vector<Layout>& checkpoints, int64_t entry) const;

  Ports& ports() { return ports_; }

 protected:
  Worker(const Schedule& schedule, const Assignment& assignment);

  /// Runs the tasks of Phase::Begin or Phase::End.
  virtual void run_for_rows(Phase phase) = 0;
  /// Runs the per-step phases, and leaves each carry at the start of its array.
  virtual void run_chunk(int64_t steps) = 0;
  virtual void perform(const StridedCopy& copy) const = 0;
  /// Whether a port goes through working memory.
  [[nodiscard]] virtual bool is_staged(size_t index) const;

  /// Whether it does so in the last block, to fill the lanes for which the batch has no rows.
  [[nodiscard]] bool may_be_padded(size_t index) const;
  [[nodiscard]] bool holds_sizes(size_t index) const;

  /// Points `arrays_` at some steps of the ports of one level, and copies staged inputs in.
  void bind_ports(Level level, int64_t first, int64_t steps);
  /// Copies staged outputs out.
  void flush_outputs(Level level, int64_t first, int64_t steps) const;
  /// Runs one of the schedule's host calls, for some steps of the current chunk.
  void call_host(int number, lf::Steps steps);

  const Schedule& schedule_;
  Resizer resize_;
  std::vector<Slot> slots_;  // the schedule's, at the sizes of this run
  Ports ports_;
  Partition partition_;
  bool is_backward_;
  std::vector<lf::Array> own_;     // working memory for each slot
  std::vector<lf::Array> arrays_;  // what the kernel sees: that, or a tensor
  int64_t first_row_ = 0;
  int64_t rows_ = 1;
  int64_t lanes_ = 1;  // in use in each of those

 private:
  [[nodiscard]] bool is_copied(size_t index) const;
  void transfer(size_t slot, int64_t first, int64_t steps, int64_t rows) const;
  [[nodiscard]] StridedCopy padding_of(const Layout& own, Node filled, int row_axis,
                                       int64_t steps) const;
  void move_carries(const std::vector<Layout>& checkpoints, int64_t entry, bool saves) const;

  const Resources& resources_;
  std::map<int, HostLink> host_links_;  // by number
  int64_t opening_step_ = 0;            // the first that the current chunk takes
};

/// The same entries, last first.
inline lf::Array reversed(const lf::Array& array, int64_t entries) {
  return {array.at<char>(entries - 1, 0), -array.step, array.row};
}

}  // namespace loopfuse
