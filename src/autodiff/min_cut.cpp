#include "autodiff/min_cut.h"

#include <algorithm>
#include <limits>

namespace loopfuse {
namespace {

constexpr int64_t kUnlimited = std::numeric_limits<int64_t>::max() / 2;

/// Arcs come in pairs: `arc ^ 1` runs the other way.
class Network {
 public:
  explicit Network(int vertices) : leaving_(vertices) {}

  void connect(int from, int to, int64_t capacity) {
    leaving_[from].push_back(static_cast<int>(arcs_.size()));
    arcs_.push_back({to, capacity});
    leaving_[to].push_back(static_cast<int>(arcs_.size()));
    arcs_.push_back({from, 0});
  }

  /// Pushes the maximum flow, and returns which vertices could still send more to the sink.
  std::vector<bool> saturate(int source, int sink) {
    while (true) {
      std::vector<int> onward(leaving_.size(), -1);
      std::vector<bool> reaches = search_back(sink, onward);
      if (!reaches[source]) {
        return reaches;
      }
      int64_t flow = kUnlimited;
      for (int at = source; at != sink; at = arcs_[onward[at]].to) {
        flow = std::min(flow, arcs_[onward[at]].spare);
      }
      for (int at = source; at != sink; at = arcs_[onward[at]].to) {
        arcs_[onward[at]].spare -= flow;
        arcs_[onward[at] ^ 1].spare += flow;
      }
    }
  }

 private:
  struct Arc {
    int to;
    int64_t spare;
  };

  std::vector<bool> search_back(int sink, std::vector<int>& onward) const {
    std::vector<bool> reaches(leaving_.size());
    std::vector<int> queue{sink};
    reaches[sink] = true;
    for (size_t head = 0; head < queue.size(); ++head) {
      for (const int arc : leaving_[queue[head]]) {
        const int before = arcs_[arc].to;
        if (!reaches[before] && arcs_[arc ^ 1].spare > 0) {
          reaches[before] = true;
          onward[before] = arc ^ 1;
          queue.push_back(before);
        }
      }
    }
    return reaches;
  }

  std::vector<std::vector<int>> leaving_;
  std::vector<Arc> arcs_;
};

}  // namespace

std::vector<int> min_cut(const CutProblem& problem) {
  // Vertex v becomes an arc from v to count + v, so that cutting arcs cuts vertices.
  const int count = static_cast<int>(problem.cost.size());
  const int source = 2 * count;
  const int sink = source + 1;
  Network network(sink + 1);
  for (int v = 0; v < count; ++v) {
    network.connect(v, count + v, problem.cost[v]);
  }
  for (const auto& [from, to] : problem.edges) {
    network.connect(count + from, to, kUnlimited);
  }
  for (const int v : problem.sources) {
    network.connect(source, v, kUnlimited);
  }
  for (const int v : problem.sinks) {
    network.connect(count + v, sink, kUnlimited);
  }
  const std::vector<bool> reaches_sink = network.saturate(source, sink);
  std::vector<int> cut;
  for (int v = 0; v < count; ++v) {
    if (!reaches_sink[v] && reaches_sink[count + v]) {
      cut.push_back(v);
    }
  }
  return cut;
}

}  // namespace loopfuse
