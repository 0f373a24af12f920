#pragma once

#include "schedule/jobs.h"

namespace loopfuse {

/// A job that must come before another.
struct Need {
  int job;
  bool through_memory;  // so the two cannot share a nest
};

/// The jobs of one task, in ascending order: a product, or all that a nest does.
using Group = std::vector<int>;

/// The shape that a job of a nest loops over.
Shape domain_of(const Graph& graph, const Job& job);

/// Puts jobs of one shape in as few nests as their needs allow. The groups are in running order.
std::vector<Group> group_jobs(const Graph& graph, const std::vector<Job>& jobs,
                              const std::vector<std::vector<Need>>& needs);

/// A compiler's time grows faster than a function's length, so a long nest runs in pieces.
std::vector<Group> cut_long_groups(const std::vector<Job>& jobs,
                                   const std::vector<std::vector<Need>>& needs,
                                   const std::vector<Group>& groups);

}  // namespace loopfuse
