#include "lower/aliasing.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "ir/loop.h"
#include "ir/text.h"

namespace loopfuse {
namespace {

struct NarrowInteger {
  std::string_view name;
  double lowest;
  double values;
};

constexpr NarrowInteger kNarrowIntegers[] = {{"uint8", 0, 0x1p8},
                                             {"int8", -0x1p7, 0x1p8},
                                             {"int16", -0x1p15, 0x1p16},
                                             {"int32", -0x1p31, 0x1p32}};

/// Finds what was last written to a slice. Cells edit their gates one by one in place, and the
/// array that joins them need then never be built.
Value skip_rejoining(Value view) {
  if (view.op() == Op::Reshape) {
    return reshape(skip_rejoining(view.operand(0)), view.shape());
  }
  const auto is_range = [](Value x) { return x.op() == Op::Slice && x.node().attributes[2] == 1; };
  if (!is_range(view)) {
    return view;
  }
  const Value source = view.operand(0);
  const int axis = view.node().axis();
  const int64_t count = view.size(axis);
  int64_t start = view.node().attributes[1];
  if (is_range(source) && source.node().axis() == axis) {
    return skip_rejoining(
        slice(source.operand(0), axis, source.node().attributes[1] + start, count));
  }
  if (source.op() == Op::Concat && source.node().axis() == axis) {
    for (const Id id : source.node().operands) {
      const Value part(view.graph(), id);
      if (start >= 0 && start + count <= part.size(axis)) {
        return skip_rejoining(slice(part, axis, start, count));
      }
      start -= part.size(axis);
    }
  }
  return view;
}

/// A view, traced from a placeholder so that no folding hides its steps.
class ViewChain {
 public:
  ViewChain(Value parent, const TensorStore::Replay& replay)
      : parent_(parent),
        placeholder_(build(parent.graph(), {.op = Op::Cotangent,
                                            .dtype = parent.dtype(),
                                            .shape = parent.shape(),
                                            .attributes = {-1, -1}})),
        view_(replay(placeholder_)) {}

  [[nodiscard]] bool detaches() const {
    for (Value step = view_; step.id() != placeholder_.id(); step = step.operand(0)) {
      if (step.op() == Op::Detach) {
        return true;
      }
    }
    return false;
  }

  /// The parent's value once the view holds `value`.
  [[nodiscard]] Value write(Value value) const {
    for (Value step = view_; step.id() != placeholder_.id(); step = step.operand(0)) {
      const Node& node = step.node();
      if (node.op == Op::Reshape) {
        value = reshape(value, step.operand(0).shape());
      } else if (node.op == Op::Permute) {
        value = unpermute(value, node.attributes);
      } else if (node.op == Op::Slice) {
        value = replace_slice(applied(step.operand(0)), value, node.axis(), node.attributes[1],
                              node.attributes[2]);
      } else if (node.op != Op::Detach) {
        throw Unsupported("an expanded or unfolded view is edited in place");
      }
    }
    return value;
  }

 private:
  [[nodiscard]] Value applied(Value step) const {
    if (step.id() == placeholder_.id()) {
      return parent_;
    }
    Node node = step.node();
    node.operands = {applied(step.operand(0)).id()};
    return build(step.graph(), std::move(node));
  }

  Value parent_;
  Value placeholder_;
  Value view_;
};

}  // namespace

Value wrap_around(Value value, std::string_view dtype) {
  const auto* narrow = std::ranges::find(kNarrowIntegers, dtype, &NarrowInteger::name);
  if (narrow == std::end(kNarrowIntegers) || value.dtype() != DType::Int64) {
    return value;
  }
  if (value.op() == Op::Constant) {
    const double number = value.node().number;
    const double turns = std::floor((number - narrow->lowest) / narrow->values);
    return full_like(value, number - turns * narrow->values);
  }
  const Value rest = elementwise(Op::Mod, {value - narrow->lowest, narrow->values});
  return where(rest < 0, rest + narrow->values, rest) + narrow->lowest;
}

std::string_view promote_integers(std::string_view a, std::string_view b) {
  if (a == "bool" || b == "bool") {
    return a == "bool" ? b : a;
  }
  const auto position = [](std::string_view name) {
    return std::ranges::find(kNarrowIntegers, name, &NarrowInteger::name);
  };
  const auto* wider = std::max(position(a), position(b));
  if (wider == std::end(kNarrowIntegers)) {
    return "int64";
  }
  return a != b && wider->name == "int8" ? "int16" : wider->name;  // with uint8
}

std::optional<DType> dtype_named(std::string_view name) {
  if (std::ranges::count(kNarrowIntegers, name, &NarrowInteger::name) > 0) {
    return DType::Int64;
  }
  for (const DTypeInfo& row : kDTypes) {
    if (name == name_of(row.dtype)) {
      return row.dtype;
    }
  }
  return std::nullopt;
}

TensorStore::TensorStore(const Recording& recording, Graph& graph)
    : recording_(recording), graph_(graph), slot_of_(recording.tensors.size()) {
  for (int tensor = 0; tensor < count_of(slot_of_); ++tensor) {
    define_failure(tensor, Unsupported("a tensor is neither an input nor made by a recorded call"));
  }
}

DType TensorStore::dtype(int tensor) const {
  const std::string& name = recording_.tensors.at(tensor).dtype;
  if (const auto known = dtype_named(name)) {
    return *known;
  }
  throw Unsupported(text("tensors of dtype {} are not fused", name));
}

bool TensorStore::was_edited(int tensor) const {
  return slots_[owner_of(slot_of_.at(tensor))].edits > 0;
}

void TensorStore::bind(int tensor, Slot slot) {
  slot_of_.at(tensor) = count_of(slots_);
  slots_.push_back(std::move(slot));
}

void TensorStore::define(int tensor, Value value) {
  bind(tensor, {.shape = value.shape(), .value = value, .original = value});
}

void TensorStore::define_view(int tensor, int parent, Value value, Replay replay) {
  const int parent_slot = slot_of_.at(parent);
  bind(tensor, {.shape = value.shape(),
                .value = value,
                .parent = parent_slot,
                .replay = std::move(replay),
                .edits = slots_[owner_of(parent_slot)].edits});
}

void TensorStore::define_failure(int tensor, const Unsupported& reason) {
  bind(tensor, {.shape = recording_.tensors.at(tensor).shape, .failure = reason});
}

void TensorStore::suspect_sharing(int a, int b) {
  link_suspects(owner_of(slot_of_.at(a)), owner_of(slot_of_.at(b)));
}

void TensorStore::link_suspects(int first, int second) {
  slots_[first].suspects.push_back(second);
  slots_[second].suspects.push_back(first);
}

int TensorStore::owner_of(int slot) const {
  while (slots_[slot].parent >= 0) {
    slot = slots_[slot].parent;
  }
  return slot;
}

Value TensorStore::value_of(int slot) {
  const Slot& owner = slots_[owner_of(slot)];
  if (owner.failure) {
    throw *owner.failure;
  }
  Slot& view = slots_[slot];
  if (view.edits != owner.edits) {
    view.value = skip_rejoining(view.replay(value_of(view.parent)));
    view.edits = owner.edits;
  }
  return view.value;
}

void TensorStore::write(int tensor, Value value, bool grad_enabled, int call) {
  int target = slot_of_.at(tensor);
  int owner = owner_of(target);
  bool through_detach = false;
  Value whole = value;
  for (int slot = target; slot != owner; slot = slots_[slot].parent) {
    const ViewChain chain(value_of(slots_[slot].parent), slots_[slot].replay);
    // A detached alias of a constant can start a history that its source does not share.
    // Factories such as `zeros_like` hand out one of these while they are being recorded.
    if (chain.detaches() && is_differentiable(value) && !is_differentiable(value_of(owner))) {
      slots_[slot].parent = -1;
      slots_[slot].edits = slots_[owner].edits;
      link_suspects(slot, owner);
      owner = slot;
      break;
    }
    through_detach = through_detach || chain.detaches();
    whole = chain.write(whole);
  }
  // Through `detach` or `.data`, the edit could also change what backward has saved.
  const Value old = value_of(owner);
  if (through_detach && (is_differentiable(old) || is_differentiable(value))) {
    throw Unsupported("a tensor that may carry a gradient is edited in place through detach");
  }
  if (!grad_enabled && is_differentiable(old)) {
    // Autograd keeps the old derivative for the new value.
    whole = detach(whole) + where(equal(old - old, 0), old - detach(old), 0);
    target = owner;
    value = whole;
  }
  slots_[owner].value = whole;
  slots_[owner].failure.reset();
  slots_[target].value = value;
  slots_[target].edits = ++slots_[owner].edits;
  spoil_suspects(owner, Unsupported("a tensor is edited in place while another may share its "
                                    "memory; clone it first",
                                    call));
}

void TensorStore::spoil(int tensor, const Unsupported& reason) {
  const int owner = owner_of(slot_of_.at(tensor));
  slots_[owner].failure = reason;
  ++slots_[owner].edits;
  spoil_suspects(owner, reason);
}

void TensorStore::spoil_suspects(int owner, const Unsupported& reason) {
  std::set<int> seen{owner};
  std::vector<int> pending = slots_[owner].suspects;
  while (!pending.empty()) {
    const int next = pending.back();
    pending.pop_back();
    if (seen.insert(next).second) {
      Slot& slot = slots_[next];
      slot.failure = slot.failure.value_or(reason);
      ++slot.edits;
      pending.insert(pending.end(), slot.suspects.begin(), slot.suspects.end());
    }
  }
}

bool TensorStore::is_differentiable(Value value) {
  for (Id id = count_of(differentiable_); id <= value.id(); ++id) {
    const Node& node = graph_[id];
    const std::span<const Id> sources =
        node.op == Op::Custom ? CustomParts(node).inputs : std::span(node.operands);
    const bool reached =
        node.op == Op::Input || node.op == Op::State ||
        std::ranges::any_of(sources, [&](Id x) -> bool { return differentiable_[x]; });
    differentiable_.push_back(reached && is_float(node.dtype) && node.op != Op::Detach);
  }
  return differentiable_[value.id()];
}

Value TensorStore::detached(Value value) {
  return is_differentiable(value) ? detach(value) : value;
}

}  // namespace loopfuse
