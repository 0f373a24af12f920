#pragma once

#include <memory>

#include "runtime/worker.h"
#include "schedule/footprint.h"

// What the driver asks of a device. src/cpu and src/cuda implement it.
namespace loopfuse {

/// One run of a kernel: its set-up has been done, and its workers are ready.
class Execution {
 public:
  virtual ~Execution() = default;

  virtual Worker& worker(int64_t index) = 0;
  /// Adds up the workers' totals and writes the outputs that depend on them. Throws KernelFault.
  virtual void finish() = 0;
};

/// A loop that is scheduled for one back end, and its machine code, which is built on first use.
class Kernel {
 public:
  explicit Kernel(Schedule schedule)
      : schedule_(std::move(schedule)), footprint_(footprint_of(schedule_)) {}
  virtual ~Kernel() = default;

  [[nodiscard]] const Schedule& schedule() const { return schedule_; }
  [[nodiscard]] const Footprint& footprint() const { return footprint_; }
  [[nodiscard]] virtual std::string source() const = 0;

  // These throw BuildError.
  virtual void build() const = 0;
  [[nodiscard]] virtual std::unique_ptr<Execution> start(const Assignment& assignment) const = 0;

 private:
  Schedule schedule_;
  Footprint footprint_;
};

class Backend {
 public:
  virtual ~Backend() = default;

  [[nodiscard]] virtual bool is_gpu() const = 0;
  /// Zero if it has no vectors.
  [[nodiscard]] virtual int64_t vector_bytes() const { return 0; }
  [[nodiscard]] virtual std::unique_ptr<Kernel> make_kernel(Loop loop) const = 0;
  [[nodiscard]] virtual Partition partition(const Footprint& footprint, int64_t steps, int64_t rows,
                                            const Resources& resources) const = 0;
  /// Working memory for the length of one run.
  [[nodiscard]] virtual std::shared_ptr<char> allocate(int64_t bytes,
                                                       const Resources& resources) const = 0;
  /// A hint that this memory is about to be written in full.
  virtual void will_fill(char* /*data*/, int64_t /*bytes*/) const {}
};

}  // namespace loopfuse
