#pragma once

#include <deque>
#include <functional>
#include <optional>

#include "ir/error.h"
#include "ir/value.h"
#include "lower/recording.h"

namespace loopfuse {

std::optional<DType> dtype_named(std::string_view name);

/// Narrow integers are held as int64, in the front end's arrays too. This makes them overflow
/// alike.
Value wrap_around(Value value, std::string_view dtype);

/// PyTorch's promotion of two integer or boolean types. Any other type counts as int64.
std::string_view promote_integers(std::string_view a, std::string_view b);

/// The current value of each recorded tensor, as in-place calls edit the memory that views share.
///
/// A tensor that could not be lowered holds the reason instead, which is thrown when it is read.
/// So a call that no result depends on costs nothing.
class TensorStore {
 public:
  /// Computes a view from the value of the tensor that it was taken from.
  using Replay = std::function<Value(Value)>;

  TensorStore(const Recording& recording, Graph& graph);

  [[nodiscard]] const Recording& recording() const { return recording_; }

  [[nodiscard]] const Shape& shape(int tensor) const { return slots_[slot_of_.at(tensor)].shape; }
  [[nodiscard]] DType dtype(int tensor) const;
  [[nodiscard]] bool was_edited(int tensor) const;
  Value read(int tensor) { return value_of(slot_of_.at(tensor)); }
  /// The value that `define` gave the tensor, before any edit.
  [[nodiscard]] Value original(int tensor) const { return slots_[slot_of_.at(tensor)].original; }

  /// Each of these gives `tensor` a new identity; views taken from it earlier keep the old one.
  void define(int tensor, Value value);
  void define_view(int tensor, int parent, Value value, Replay replay);
  void define_failure(int tensor, const Unsupported& reason);

  /// Notes that two tensors may or may not share memory, so an edit to one spoils the other.
  void suspect_sharing(int a, int b);

  void write(int tensor, Value value, bool grad_enabled, int call);
  /// Stands for a write whose value is unknown.
  void spoil(int tensor, const Unsupported& reason);

  /// `value`, cut off from the gradient unless it is already.
  Value detached(Value value);

 private:
  struct Slot {
    Shape shape;
    Value value = {};
    Value original = {};
    std::optional<Unsupported> failure = {};
    int parent = -1;
    Replay replay = {};
    int edits = 0;                   // of an owner of memory; in a view, how many `value` reflects
    std::vector<int> suspects = {};  // of an owner: other owners that may be the same memory
  };

  void bind(int tensor, Slot slot);
  [[nodiscard]] int owner_of(int slot) const;
  Value value_of(int slot);
  bool is_differentiable(Value value);
  void link_suspects(int first, int second);
  void spoil_suspects(int owner, const Unsupported& reason);

  const Recording& recording_;
  Graph& graph_;
  std::deque<Slot> slots_;  // a deque, so that references to shapes survive
  std::vector<int> slot_of_;
  std::vector<bool> differentiable_;  // by node, extended on demand
};

}  // namespace loopfuse
