#pragma once

#include "runtime/ports.h"

namespace loopfuse {

/// Joins a host call of a schedule to the front end, for the length of one run.
class HostLink {
 public:
  using Perform = std::function<void(const StridedCopy&)>;

  HostLink(const Schedule& schedule, const HostCall& call, const Resources& resources);

  /// Copies entry `t` of the operands to the front end, has it run `step`, and copies the results
  /// back.
  void run(std::span<const lf::Array> arrays, int64_t t, int64_t step, const Perform& perform);

 private:
  [[nodiscard]] Layout in_kernel(std::span<const lf::Array> arrays, Id id, int64_t t) const;

  const Schedule& schedule_;
  const HostCall& call_;
  std::vector<Id> operands_;
  std::unique_ptr<HostRunner> runner_;
  std::vector<Layout> operand_layouts_;
  std::vector<Layout> result_layouts_;
  bool has_run_ = false;
};

}  // namespace loopfuse
