#include "passes/choose_lanes.h"

#include <algorithm>

#include "passes/across_rows.h"

namespace loopfuse {
namespace {

// All costs are estimates in cycles, fitted to the `small` section of the benchmark.
constexpr double kLoneElement = 1.5;  // that is loaded or stored apart from its neighbours
constexpr double kFold = 4;           // of a vector's lanes into one number
constexpr double kPartialVector = 1;  // more than a whole one
constexpr double kProductCall = 120;
constexpr double kTileRow = 10;          // of a product with a packed weight
constexpr double kPivot = 25;            // a division and a root, which the next column waits for
constexpr double kWeightGradient = 1.6;  // in lanes it is added up at each step, and not by tiles

/// What a step costs for one row, and for a group of rows that share vectors.
struct Costs {
  double row = 0;
  double group = 0;
};

double cycles_per_vector(Op op) {
  switch (op) {
    case Op::Div:
    case Op::Sqrt:
      return 4;
    default:
      return op == Op::Pow || (op >= Op::Exp && op <= Op::Erfc) ? 12 : 1;
  }
}

class Estimator {
 public:
  Estimator(const Loop& loop, int64_t vector_bytes, bool is_trained)
      : graph_(loop.graph),
        by_row_(nodes_by_row(loop)),
        vector_bytes_(vector_bytes),
        lanes_(vector_bytes / size_of(DType::Float32)),
        is_trained_(is_trained) {}

  [[nodiscard]] int64_t lanes() const { return lanes_; }

  /// Of a node that changes at each step.
  [[nodiscard]] Costs of_node(Id id) const {
    const Node& node = graph_[id];
    if (!by_row_[id]) {
      const double shared = node.kind() == OpKind::Elementwise ? vectors(node, true) : 0;
      return {shared, shared};
    }
    switch (node.kind()) {
      case OpKind::Leaf:
      case OpKind::View:
        return {};
      case OpKind::Routine:
        return of_routine(node);
      case OpKind::Elementwise: {
        const auto is_view = [&](Id operand) { return is_strided(operand); };
        const double cycles = cycles_per_vector(node.op);
        const bool is_flat = std::ranges::none_of(node.operands, is_view);
        return {cycles * vectors(node, is_flat), cycles * in_lanes(node)};
      }
      default:
        return of_structured(node);
    }
  }

  /// A group's rows are moved into lanes, or out of them, element by element.
  [[nodiscard]] Costs of_port(const Port& port) const {
    const Node& node = graph_[port.node];
    const bool is_moved = port.level == Level::Step && port.row_axis >= 0 && node.elements() > 1;
    return {.group = is_moved ? static_cast<double>(node.elements() * lanes_) : 0};
  }

 private:
  [[nodiscard]] bool is_strided(Id id) const {
    const Node& node = graph_[id];
    return node.op == Op::Reshape ? is_strided(node.operands[0]) : node.kind() == OpKind::View;
  }

  [[nodiscard]] int64_t per_vector(const Node& node) const {
    return vector_bytes_ / (node.dtype == DType::Float64 ? 8 : 4);
  }

  /// With vectors along the row: through all of it, or along its last axis.
  [[nodiscard]] double vectors(const Node& node, bool is_flat) const {
    const Shape shape = squeezed(node.shape);
    const int64_t run = is_flat || shape.empty() ? node.elements() : shape.back();
    const double partial = run % per_vector(node) != 0 ? kPartialVector : 0;
    const int64_t runs = node.elements() / run;
    return static_cast<double>(runs) *
           (static_cast<double>(ceil_div(run, per_vector(node))) + partial);
  }

  [[nodiscard]] double in_lanes(const Node& node) const {
    const int64_t per_element = lanes_ / per_vector(node);
    return static_cast<double>(node.elements() * per_element);
  }

  [[nodiscard]] Costs of_routine(const Node& node) const {
    const auto side = static_cast<double>(node.shape[1]);
    const bool is_solve = node.op == Op::Substitute || node.op == Op::LuSolve;
    const double scalar_work =
        is_solve ? vectors(node, false) * side : in_lanes(node) * kLoneElement;
    const double pivots = kPivot * side * static_cast<double>(node.shape[0]);
    return {scalar_work + pivots, in_lanes(node) * side / 2 + pivots};
  }

  [[nodiscard]] Costs of_product(const Node& node) const {
    const auto depth = static_cast<double>(graph_[node.operands[0]].shape.back());
    const int64_t rows = node.elements() / node.shape.back();
    const bool is_packed = graph_[node.operands[1]].level == Level::Shared;
    const int64_t tiled = rows * ceil_div(node.shape.back(), per_vector(node));
    const double calls = is_packed ? kTileRow * static_cast<double>(rows) : kProductCall;
    const double gradient = is_packed && is_trained_ ? kWeightGradient : 1;
    return {calls + depth * static_cast<double>(tiled), (depth + 1) * in_lanes(node) * gradient};
  }

  [[nodiscard]] Costs of_indexing(const Node& node) const {
    const Node& index = graph_[node.operands[1]];
    const bool is_along_vectors =
        element_count(std::span(node.shape).subspan(node.axis() + 1)) == 1;
    const double alone = 2 * kLoneElement * static_cast<double>(index.elements());
    const double together = 2 * static_cast<double>(index.elements());
    return {is_along_vectors ? alone : 2 * vectors(index, false),
            by_row_[node.operands[1]] ? alone * static_cast<double>(lanes_) : together};
  }

  [[nodiscard]] Costs of_structured(const Node& node) const {
    if (node.op == Op::Matmul) {
      return of_product(node);
    }
    if (node.op == Op::Gather || node.op == Op::Scatter) {
      return of_indexing(node);
    }
    Costs costs;
    if (node.op == Op::Update || node.op == Op::Custom) {
      return costs;  // their operands do the work
    }
    for (const Id operand : node.operands) {
      costs.row += (node.op == Op::Concat ? 2 : 1) * vectors(graph_[operand], false);
      costs.group += in_lanes(graph_[operand]);
    }
    if (node.op == Op::Sum || node.op == Op::Max) {
      const Shape terms = squeezed(graph_[node.operands[0]].shape);
      const bool folds =
          squeezed(node.shape).empty() || squeezed(node.shape).back() != terms.back();
      costs.row += folds ? kFold * static_cast<double>(node.elements()) : 0;
    }
    return costs;
  }

  const Graph& graph_;
  NodeSet by_row_;
  int64_t vector_bytes_;
  int64_t lanes_;
  bool is_trained_;
};

}  // namespace

int64_t possible_lanes(const Loop& one_row, int64_t rows, int64_t vector_bytes) {
  for (Id id = 0; id < one_row.graph.size(); ++id) {
    const Node& node = one_row.graph[id];
    if (node.level != Level::Shared && (node.op == Op::Order || node.op == Op::Host)) {
      return 1;
    }
  }
  return rows == 1 || vector_bytes == 0 ? 1 : vector_bytes / size_of(DType::Float32);
}

bool gains_from_lanes(const Loop& one_row, int64_t rows, int64_t vector_bytes, bool is_trained) {
  constexpr double kLeastGain = 1.3;  // since the estimates are rough
  constexpr int64_t kThreads = 2;     // that the rows should keep busy
  const Estimator estimator(one_row, vector_bytes, is_trained);
  Costs total;
  const auto add = [&](Costs costs) { total = {total.row + costs.row, total.group + costs.group}; };
  for (Id id = 0; id < one_row.graph.size(); ++id) {
    add(one_row.graph[id].level == Level::Step ? estimator.of_node(id) : Costs());
  }
  for (const auto* ports : {&one_row.inputs, &one_row.outputs}) {
    std::ranges::for_each(*ports, [&](const Port& port) { add(estimator.of_port(port)); });
  }
  const auto rows_in_turn = static_cast<double>(ceil_div(rows, kThreads));
  const auto groups_in_turn = static_cast<double>(ceil_div(rows, kThreads * estimator.lanes()));
  return total.row * rows_in_turn > kLeastGain * total.group * groups_in_turn;
}

}  // namespace loopfuse
