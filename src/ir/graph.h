#pragma once

#include <deque>
#include <map>
#include <string>
#include <tuple>

#include "ir/extents.h"
#include "ir/ops.h"
#include "ir/type.h"

namespace loopfuse {

using Id = int;

/// Where the user wrote a value. It only labels generated code and reports.
struct Origin {
  std::string name = {};
  int line = 0;
};

struct Node {
  Op op = Op::Constant;
  std::vector<Id> operands = {};
  DType dtype = DType::Float32;
  Shape shape = {};
  Ints attributes = {};
  double number = 0;            // a Constant's value
  Level level = Level::Shared;  // given for leaves and totals, otherwise that of the operands
  Origin origin = {};

  [[nodiscard]] OpKind kind() const { return info(op).kind; }
  [[nodiscard]] int rank() const { return count_of(shape); }
  [[nodiscard]] int64_t elements() const { return element_count(shape); }
  [[nodiscard]] int64_t bytes() const { return elements() * size_of(dtype); }
  [[nodiscard]] int axis() const { return static_cast<int>(attributes.at(0)); }
};

/// Pure nodes in an order where operands come first. Equal nodes are stored once.
class Graph {
 public:
  Id add(Node node);

  const Node& operator[](Id id) const { return nodes_[id]; }
  [[nodiscard]] Id size() const { return count_of(nodes_); }

  /// Nodes added from now on without an origin of their own get this one.
  void set_origin(Origin origin) { origin_ = std::move(origin); }
  void rename(Id id, std::string name) { nodes_[id].origin.name = std::move(name); }

  /// Set them before adding any node whose shape has one.
  void set_extents(Extents extents) { extents_ = std::move(extents); }
  [[nodiscard]] const Extents& extents() const { return extents_; }

 private:
  using Key = std::tuple<Op, std::vector<Id>, DType, Shape, Ints, uint64_t, Level>;

  std::deque<Node> nodes_;  // a deque, so that references survive `add`
  std::map<Key, Id> known_;
  Origin origin_;
  Extents extents_;
};

}  // namespace loopfuse
