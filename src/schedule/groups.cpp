#include "schedule/groups.h"

#include <algorithm>
#include <limits>
#include <map>

namespace loopfuse {
namespace {

using Needs = std::vector<std::vector<Need>>;

/// A job's wave follows those that it needs through memory. Each runs as early as possible; then
/// arithmetic is put off until its first use, to stay in registers.
std::vector<int> assign_waves(const std::vector<Job>& jobs, const Needs& needs) {
  std::vector<int> waves(jobs.size());
  for (int j = 0; j < count_of(jobs); ++j) {
    for (const Need& need : needs[j]) {
      waves[j] = std::max(waves[j], waves[need.job] + (need.through_memory ? 1 : 0));
    }
  }
  constexpr int kUnneeded = std::numeric_limits<int>::max();
  std::vector<int> latest(jobs.size(), kUnneeded);
  for (int j = count_of(jobs) - 1; j >= 0; --j) {
    if (latest[j] != kUnneeded && std::holds_alternative<Id>(jobs[j].work)) {
      waves[j] = latest[j];
    }
    for (const Need& need : needs[j]) {
      latest[need.job] = std::min(latest[need.job], waves[j] - (need.through_memory ? 1 : 0));
    }
  }
  return waves;
}

/// Takes groups in running order, and joins each to the last one of its shape if nothing must run
/// between them.
class Joiner {
 public:
  Joiner(const Graph& graph, const std::vector<Job>& jobs, const Needs& needs)
      : graph_(graph), jobs_(jobs), needs_(needs) {}

  void add(Group group) {
    const auto partner = std::find_if(groups_.rbegin(), groups_.rend(), [&](const Group& other) {
      return suit_each_other(jobs_[other[0]], jobs_[group[0]]);
    });
    if (partner == groups_.rend() || !join(std::prev(partner.base()), group)) {
      groups_.push_back(std::move(group));
    }
  }

  std::vector<Group> take() && { return std::move(groups_); }

 private:
  /// A nest with a short last axis may be one long loop alone, but not beside a broadcast.
  [[nodiscard]] bool suit_each_other(const Job& a, const Job& b) const {
    if (!a.is_in_nest() || !b.is_in_nest() || a.phase != b.phase) {
      return false;
    }
    const Shape domain = domain_of(graph_, a);
    return domain == domain_of(graph_, b) &&
           (domain.size() < 2 || 2 * domain.back() >= kVectorElements);
  }

  template <class Predicate>
  [[nodiscard]] bool any_need(const Group& group, Predicate holds) const {
    return std::ranges::any_of(group, [&](int j) { return std::ranges::any_of(needs_[j], holds); });
  }

  bool join(std::vector<Group>::iterator earlier, const Group& later) {
    const auto is_earlier = [&](int j) { return std::ranges::binary_search(*earlier, j); };
    NodeSet follows(jobs_.size());  // the jobs that need the earlier group to be complete
    for (auto between = std::next(earlier); between != groups_.end(); ++between) {
      if (any_need(*between,
                   [&](Need need) { return follows[need.job] || is_earlier(need.job); })) {
        std::ranges::for_each(*between, [&](int j) { follows[j] = true; });
      }
    }
    if (any_need(later, [&](Need need) {
          return follows[need.job] || (need.through_memory && is_earlier(need.job));
        })) {
      return false;
    }
    Group joined;
    std::ranges::merge(*earlier, later, std::back_inserter(joined));
    const auto rest = groups_.erase(earlier);
    const auto followers = std::stable_partition(
        rest, groups_.end(), [&](const Group& group) { return !follows[group[0]]; });
    groups_.insert(followers, std::move(joined));
    return true;
  }

  const Graph& graph_;
  const std::vector<Job>& jobs_;
  const Needs& needs_;
  std::vector<Group> groups_;
};

/// Lists the jobs of a group so that each follows closely on those that it needs.
void add_in_order_of_need(int job, const Group& group, const Needs& needs, std::set<int>& listed,
                          std::vector<int>& order) {
  if (!std::ranges::binary_search(group, job) || !listed.insert(job).second) {
    return;
  }
  for (const Need& need : needs[job]) {
    add_in_order_of_need(need.job, group, needs, listed, order);
  }
  order.push_back(job);
}

}  // namespace

std::vector<Group> cut_long_groups(const std::vector<Job>& jobs, const Needs& needs,
                                   const std::vector<Group>& groups) {
  constexpr int kMostWeight = 160;  // about where a nest's values stop fitting in registers anyway
  const auto weight_of = [&](int job) {
    return std::holds_alternative<Store>(jobs[job].work) ? 6 : 1;
  };
  std::vector<Group> pieces;
  for (const Group& group : groups) {
    std::set<int> listed;
    std::vector<int> order;
    for (const bool wants_stores : {true, false}) {
      for (const int job : group) {
        if (std::holds_alternative<Store>(jobs[job].work) == wants_stores) {
          add_in_order_of_need(job, group, needs, listed, order);
        }
      }
    }
    const int total = std::transform_reduce(order.begin(), order.end(), 0, std::plus(), weight_of);
    int weight = 0;
    pieces.emplace_back();
    for (const int job : order) {
      if (weight >= kMostWeight && total > 2 * kMostWeight) {
        pieces.emplace_back();
        weight = 0;
      }
      pieces.back().push_back(job);
      weight += weight_of(job);
    }
  }
  std::ranges::for_each(pieces, std::ranges::sort);
  return pieces;
}

Shape domain_of(const Graph& graph, const Job& job) {
  const auto* store = std::get_if<Store>(&job.work);
  return squeezed(graph[store != nullptr ? store->value : std::get<Id>(job.work)].shape);
}

std::vector<Group> group_jobs(const Graph& graph, const std::vector<Job>& jobs,
                              const Needs& needs) {
  const std::vector<int> waves = assign_waves(jobs, needs);
  // Products and other calls come first in a wave, each by itself.
  std::map<std::tuple<Phase, int, int, Shape>, Group> by_wave;
  for (int j = 0; j < count_of(jobs); ++j) {
    const bool is_alone = !jobs[j].is_in_nest();
    const Shape domain = is_alone ? Shape() : domain_of(graph, jobs[j]);
    by_wave[{jobs[j].phase, waves[j], is_alone ? j : count_of(jobs), domain}].push_back(j);
  }
  Joiner joiner(graph, jobs, needs);
  for (auto& [when, group] : by_wave) {
    joiner.add(std::move(group));
  }
  return std::move(joiner).take();
}

}  // namespace loopfuse
