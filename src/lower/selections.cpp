#include "lower/selections.h"

#include <algorithm>
#include <functional>
#include <limits>

#include "ir/error.h"
#include "ir/text.h"
#include "lower/positions.h"

namespace loopfuse {
namespace {

/// The selection is always the outermost factor of an axis, as rows are.
class Masker {
 public:
  Masker(const Loop& loop, Extent selection)
      : loop_(loop), witness_(selection.witness), count_(loop.inputs[selection.input].node) {}

  Loop run() && {
    for (Id id = 0; id < loop_.graph.size(); ++id) {
      if (const Node& node = loop_.graph[id]; takes(node)) {
        entries_ = operand_shape(node, 0)[node.axis()];
      } else if (puts_back(node)) {
        entries_ = node.shape[node.axis()];
      }
    }
    to_all_.replace(witness_, entries_);
    return remove_dead_nodes(rewrite(loop_, std::bind_front(&Masker::for_all_entries, this)));
  }

 private:
  [[nodiscard]] bool selects(int64_t size) const { return size % witness_ == 0; }

  [[nodiscard]] const Shape& operand_shape(const Node& node, int position) const {
    return loop_.graph[node.operands[position]].shape;
  }

  [[nodiscard]] bool takes(const Node& node) const {
    return node.op == Op::Prefix && selects(node.shape[node.axis()]);
  }

  [[nodiscard]] bool puts_back(const Node& node) const {
    return node.op == Op::Unprefix && selects(operand_shape(node, 0)[node.axis()]);
  }

  [[noreturn]] static void refuse(const Node& node) {
    throw Unsupported(text("the `{}` at line {} goes along an axis that a mask or a slice has cut",
                           info(node.op).name, node.origin.line));
  }

  /// How many elements lie before each axis with the selection.
  [[nodiscard]] Ints places_in(const Shape& shape) const {
    Ints places;
    for (int axis = 0; axis < count_of(shape); ++axis) {
      if (selects(shape[axis])) {
        places.push_back(element_count(std::span(shape).first(axis)));
      }
    }
    return places;
  }

  Value mask(const Node& user) const {
    if (!mask_) {
      refuse(user);
    }
    return mask_;
  }

  /// Puts `fill` in the other entries of an operand, if they lie along that axis.
  void mask_operand(Graph& graph, Node& node, const Node& old, int position, int axis,
                    double fill) const {
    if (!selects(operand_shape(old, position)[axis])) {
      return;
    }
    const Value x(graph, node.operands[position]);
    Shape line(x.rank(), 1);
    line[axis] = x.size(axis);
    const Value repeated = broadcast(unsqueeze(mask(old), 1), {entries_, x.size(axis) / entries_});
    node.operands[position] = where(reshape(repeated, line), x, fill).id();
  }

  Value for_all_entries(Graph& graph, Node& node, Id id) {
    const Node& old = loop_.graph[id];
    if (entries_ == 0 && !places_in(old.shape).empty()) {
      refuse(old);
    }
    node.shape = to_all_(node.shape);
    for (int i = 0; i < count_of(old.operands); ++i) {
      if (old.operands[i] == count_) {
        node.operands[i] = reshape(sum(cast(mask(old), DType::Int64), {0}), {}).id();
      }
    }
    if (takes(old)) {
      const Value filled(graph, node.operands[0]);
      expect(filled.op() == Op::Where, "a selection has lost its mask");
      mask_ = reshape(corner(filled.operand(0), Shape(node.rank(), 1), node.axis()), {entries_});
    }
    if (takes(old) || puts_back(old)) {
      return {graph, node.operands[0]};
    }
    const bool scatters_entries = old.op == Op::Scatter && !selects(old.shape[old.axis()]) &&
                                  selects(operand_shape(old, 0)[old.axis()]);
    if (scatters_entries) {
      if (is_sized(graph.extents(), node.shape[node.axis()])) {
        refuse(old);
      }
      return scatter_selected(graph, node, old);
    }
    keep_entries_apart(graph, node, old);
    return {};
  }

  /// The other entries go to a spare place at the end.
  Value scatter_selected(Graph& graph, Node& node, const Node& old) const {
    const int axis = node.axis();
    const int64_t extent = node.shape[axis];
    mask_operand(graph, node, old, 1, axis, static_cast<double>(extent));
    const Value placed = scatter({graph, node.operands[0]}, {graph, node.operands[1]}, axis,
                                 extent + 1, combine_of(node));
    return slice(placed, axis, 0, extent);
  }

  void keep_entries_apart(Graph& graph, Node& node, const Node& old) const {
    switch (node.op) {
      case Op::Constant:
        node.level = Level::Shared;  // its size no longer changes
        break;
      case Op::Sum:
      case Op::Max:
        for (int axis = 0; axis < node.rank(); ++axis) {
          if (old.shape[axis] == 1) {
            mask_operand(graph, node, old, 0, axis, node.op == Op::Sum ? 0 : lowest(node.dtype));
          }
        }
        break;
      case Op::Matmul:
        mask_operand(graph, node, old, 0, node.rank() - 1, 0);
        mask_operand(graph, node, old, 1, node.rank() - 2, 0);
        break;
      default:
        if (depends_on_positions(old)) {
          refuse(old);
        }
    }
  }

  static double lowest(DType dtype) {
    constexpr double kLowestExactInteger = -0x1p52;
    return is_float(dtype) ? -std::numeric_limits<double>::infinity() : kLowestExactInteger;
  }

  /// An entry's position among the selected ones is not that among all.
  [[nodiscard]] bool depends_on_positions(const Node& node) const {
    switch (node.op) {
      case Op::Iota:
        return selects(node.shape[0]);
      case Op::Reshape:
        return places_in(node.shape) != places_in(operand_shape(node, 0));
      case Op::CheckIndex:
        return selects(node.attributes[0]);
      case Op::Scatter:
      case Op::Prefix:
      case Op::Unprefix:
        return selects(node.shape[node.axis()]) || selects(operand_shape(node, 0)[node.axis()]);
      case Op::Gather:
        return selects(operand_shape(node, 0)[node.axis()]);
      default:
        return false;
    }
  }

  const Loop& loop_;
  int64_t witness_;
  Id count_;
  int64_t entries_ = 0;  // selected or not
  Resizer to_all_;
  Value mask_;
};

}  // namespace

Loop mask_selection(Loop loop, int position) {
  Extents extents = loop.graph.extents();
  const Extent selection = extents.at(position);
  extents.erase(extents.begin() + position);
  loop.graph.set_extents(extents);
  Loop masked = Masker(loop, selection).run();
  masked.inputs.erase(masked.inputs.begin() + selection.input);
  return remove_dead_nodes(masked);
}

}  // namespace loopfuse
