#include "lower/lower_sized.h"

#include <algorithm>
#include <cmath>
#include <functional>

#include "ir/error.h"
#include "ir/text.h"
#include "lower/arguments.h"
#include "lower/lower.h"
#include "lower/selections.h"
#include "lower/sized_cuts.h"

namespace loopfuse {
namespace {

constexpr int64_t kLeastWitness = 100;  // what passes assume of such an axis, if nothing is longer
constexpr int64_t kEndOfAnySlice = int64_t{1} << 40;

void for_each_integer(Argument& argument, const std::function<void(int64_t&)>& visit) {
  if (auto* integer = std::get_if<int64_t>(&argument.value)) {
    visit(*integer);
  } else if (auto* items = std::get_if<std::vector<Argument>>(&argument.value)) {
    std::ranges::for_each(*items, [&](Argument& item) { for_each_integer(item, visit); });
  }
}

Extents witnesses_of(const Recording& recording) {
  Extents extents;
  for (const RecordedExtent& extent : recording.extents) {
    extents.push_back({extent.witness, -1, Level::Shared});
  }
  return extents;
}

/// Witnesses beyond every number that a call could hold a size against, as `x[-512:]` does.
Resizer choose_probes(Recording recording) {
  const Extents extents = witnesses_of(recording);
  int64_t least = 0;
  Ints taken;
  for (Call& call : recording.calls) {
    const bool has_sized_operand = std::ranges::any_of(operands_of(call), [&](int tensor) {
      return is_sized(extents, recording.tensors[tensor].shape);
    });
    for (auto& [name, argument] : call.arguments) {
      for_each_integer(argument, [&](int64_t number) {
        const bool is_bound = number > -kEndOfAnySlice && number < kEndOfAnySlice;
        if (has_sized_operand && is_bound && !is_sized(extents, number)) {
          least = std::max(least, std::abs(number));
        }
      });
    }
  }
  for (const Extent& extent : extents) {
    least = std::max(least, 2 * extent.witness);  // so that a count of halvings differs too
  }
  for (const RecordedTensor& tensor : recording.tensors) {
    taken.insert(taken.end(), tensor.shape.begin(), tensor.shape.end());
  }
  // Each grows by another amount, which tells `a - 1` from `b - 7` where the two are equal.
  Resizer probes;
  std::set<int64_t> growths;
  for (const Extent& extent : extents) {
    do {
      least = fresh_witness(least, taken);
    } while (!growths.insert(least - extent.witness).second);
    probes.replace(extent.witness, least);
  }
  return probes;
}

/// An extent that is tied to another takes that one's value, plus its excess.
Resizer with_ties(const Recording& recording, Resizer sizes) {
  for (const RecordedExtent& extent : recording.extents) {
    if (extent.exceeded != 0) {
      sizes.replace(extent.witness, sizes(extent.exceeded) + extent.excess);
    }
  }
  return sizes;
}

bool cuts_its_axis(Op op) {
  return op == Op::Slice || op == Op::Concat || op == Op::Window || op == Op::Unwindow;
}

/// A step that is lowered at some sizes.
struct Version {
  Version(const Recording& recording, const std::set<int>& hosted, const Resizer& untied)
      : sizes(with_ties(recording, untied)), loop(lower(resized(recording, sizes), hosted)) {}

  Resizer sizes;  // from the recording's witnesses
  Loop loop;
};

/// Turns two versions of a loop into one for any sizes.
class Generaliser {
 public:
  Generaliser(const Recording& recording, Version first, Version probe)
      : recording_(recording),
        loop_(std::move(first.loop)),
        probe_(std::move(probe.loop)),
        to_first_(std::move(first.sizes)),
        to_probe_(std::move(probe.sizes)) {}

  Loop run() && {
    if (loop_.graph.size() != probe_.graph.size()) {
      throw Unsupported(
          "an operation works in another way for each length of an axis that changes");
    }
    survey_sizes();
    add_recorded_extents();
    add_shifted_extents();
    loop_.graph.set_extents(extents_);
    return remove_dead_nodes(rewrite(loop_, std::bind_front(&Generaliser::generalise, this)));
  }

 private:
  /// Autodiff makes new sizes from the cuts of an axis, so witnesses are longer than such axes.
  void survey_sizes() {
    for (Id id = 0; id < loop_.graph.size(); ++id) {
      const Node& node = loop_.graph[id];
      const Node& other = probe_.graph[id];
      if (node.op != other.op || node.operands != other.operands || node.rank() != other.rank()) {
        refuse(node);
      }
      for (int axis = 0; axis < node.rank(); ++axis) {
        lengths_.insert({node.shape[axis], other.shape[axis]});
      }
      taken_.insert(taken_.end(), node.shape.begin(), node.shape.end());
      taken_.insert(taken_.end(), node.attributes.begin(), node.attributes.end());
      if (node.op == Op::Slice) {
        survey_slice(node, other);
      }
      if (cuts_its_axis(node.op)) {
        const int64_t whole = loop_.graph[node.operands[0]].shape[node.axis()];
        last_witness_ = std::max({last_witness_, whole, node.shape[node.axis()]});
      }
    }
  }

  /// How many entries there are from the slice's last one on.
  static int64_t room_after(const Graph& graph, const Node& slice) {
    const int64_t last =
        slice.attributes[1] + slice.attributes[2] * (slice.shape[slice.axis()] - 1);
    return graph[slice.operands[0]].shape[slice.axis()] - last;
  }

  void survey_slice(const Node& slice, const Node& other) {
    const Ints room{room_after(loop_.graph, slice), room_after(probe_.graph, other)};
    if (std::ranges::min(room) <= 0) {
      refuse(slice);  // its rule has clipped its start to a witness, but not its length
    }
    // A rule may crop here what it would pad at a shorter length. As an axis, the room keeps a run
    // from taking place in which there is none.
    lengths_.insert(room);
  }

  void add_extent(const Ints& lengths, int input, int64_t offset) {
    last_witness_ = fresh_witness(last_witness_, taken_);
    axes_.push_back({lengths, last_witness_});
    extents_.push_back({last_witness_, input, loop_.inputs.at(input).level, offset});
  }

  void add_recorded_extents() {
    for (const RecordedExtent& extent : recording_.extents) {
      const auto input =
          std::ranges::find(recording_.inputs, extent.tensor, &RecordedInput::tensor);
      int position = static_cast<int>(input - recording_.inputs.begin());
      if (extent.is_selection) {
        position = count_of(loop_.inputs);
        loop_.add_input(DType::Int64, {}, Level::Step);  // until a sum of its mask replaces it
      }
      add_extent({to_first_(extent.witness), to_probe_(extent.witness)}, position, 0);
    }
  }

  /// Rules pad and crop. The shorter lengths come first, since longer ones may be their products.
  void add_shifted_extents() {
    for (const Ints& lengths : lengths_) {
      for (int i = 0; i < count_of(recording_.extents) && !in_terms_of(axes_, lengths); ++i) {
        const int64_t offset = lengths[0] - axes_[i].lengths[0];
        if (offset == lengths[1] - axes_[i].lengths[1] && !recording_.extents[i].is_selection) {
          add_extent(lengths, extents_[i].input, offset);
        }
      }
    }
  }

  [[noreturn]] static void refuse(const Node& node) {
    throw Unsupported(text("the `{}` at line {} runs along an axis whose length changes",
                           info(node.op).name, node.origin.line));
  }

  /// A size of `node` in terms of the final witnesses.
  [[nodiscard]] int64_t final_size(const Node& node, int64_t size, int64_t probed) const {
    const std::optional<int64_t> general = in_terms_of(axes_, {size, probed});
    if (!general) {
      refuse(node);
    }
    return *general;
  }

  Value generalise(Graph& graph, Node& node, Id id) {
    if (id >= probe_.graph.size()) {
      return {};
    }
    const Node& own = loop_.graph[id];
    const Node& other = probe_.graph[id];
    for (int axis = 0; axis < node.rank(); ++axis) {
      node.shape[axis] = final_size(own, own.shape[axis], other.shape[axis]);
    }
    std::ignore = Resizer()(node.shape);  // which refuses one that is too large to count
    if (node.op == Op::Constant && node.number != other.number && !std::isnan(node.number)) {
      return broadcast(cast(explain(graph, own, own.number, other.number), node.dtype), node.shape);
    }
    const bool has_sized_cut = cuts_its_axis(node.op) && has_sized_axis(graph, node);
    if (node.op == Op::Slice && has_sized_cut) {
      return sized_slice(graph, node, other);
    }
    if (node.op == Op::CheckIndex) {
      node.attributes[0] = final_size(own, own.attributes[0], other.attributes[0]);
    } else if (own.attributes != other.attributes || needs_fixed_sizes(graph, node)) {
      refuse(own);
    }
    return has_sized_cut ? sized_join(graph, node) : Value();
  }

  [[nodiscard]] bool has_sized_axis(const Graph& graph, const Node& node) const {
    return is_sized(extents_, node.shape[node.axis()]) ||
           std::ranges::any_of(node.operands, [&](Id operand) {
             return is_sized(extents_, graph[operand].shape[node.axis()]);
           });
  }

  [[nodiscard]] bool needs_fixed_sizes(const Graph& graph, const Node& node) const {
    if (node.op != Op::Host && node.kind() != OpKind::Routine) {
      return false;
    }
    const int batch_axes = node.op == Op::Host ? 0 : 1;
    const auto is_free = [&](const Node& value) {
      return is_sized(extents_, Ints(value.shape.begin() + batch_axes, value.shape.end()));
    };
    return is_free(node) ||
           std::ranges::any_of(node.operands, [&](Id id) { return is_free(graph[id]); });
  }

  Value sized_slice(Graph& graph, const Node& slice, const Node& other) {
    const auto attribute = [&](int position) {
      const Node integer{.op = slice.op, .dtype = DType::Int64, .origin = slice.origin};
      return explain(graph, integer, static_cast<double>(slice.attributes[position]),
                     static_cast<double>(other.attributes[position]));
    };
    return gathered_slice({graph, slice.operands[0]}, slice.axis(), slice.shape, attribute(1),
                          attribute(2));
  }

  Value sized_join(Graph& graph, const Node& node) {
    if (node.op == Op::Window) {
      return gathered_window({graph, node.operands[0]}, node);
    }
    if (node.op != Op::Concat) {
      refuse(node);
    }
    Values parts;
    Values lengths;
    for (const Id operand : node.operands) {
      parts.emplace_back(graph, operand);
      lengths.push_back(value_of_size(graph, parts.back().size(node.axis())));
    }
    return gathered_concat(parts, lengths, node.axis(), node.shape);
  }

  /// A number of `node` that is `probed` at the probes, as a size plus a little.
  Value explain(Graph& graph, const Node& node, double number, double probed) {
    if (number == probed) {
      return constant(graph, number, DType::Int64);
    }
    constexpr double kExactInFloat32 = 0x1p24;
    const bool is_rounded = node.dtype == DType::Float32;
    const double largest = is_rounded ? kExactInFloat32 : kEndOfAnySlice;
    if (number != std::floor(number) || std::abs(number) >= largest ||
        probed != std::floor(probed) || std::abs(probed) >= 100 * largest) {
      refuse(node);
    }
    const auto rounding = static_cast<int64_t>(is_rounded ? std::abs(probed) / kExactInFloat32 : 0);
    // Explanations that start from two axes of which one is shifted, or tied, are really the same.
    std::map<Ints, std::pair<int64_t, int64_t>> explanations;
    for (int64_t shift = -kLargestShift; shift <= kLargestShift; ++shift) {
      for (int64_t error = -rounding; error <= rounding; ++error) {
        const Ints sizes{static_cast<int64_t>(number) - shift,
                         static_cast<int64_t>(probed) + error - shift};
        if (const std::optional<int64_t> size = in_terms_of(axes_, sizes)) {
          explanations[growth_of(*size)] = {*size, shift};
        }
      }
    }
    if (explanations.size() != 1) {
      refuse(node);
    }
    const auto [size, shift] = explanations.begin()->second;
    return value_of_size(graph, size) + static_cast<double>(shift);
  }

  /// Equal for two sizes that differ by a fixed amount.
  [[nodiscard]] Ints growth_of(int64_t size) const {
    const auto [fixed, extents] = factors_of(extents_, size);
    if (extents.size() != 1) {
      return {size};
    }
    const Ints& lengths = axes_[extents[0]].lengths;
    return {fixed, lengths[1] - lengths[0]};
  }

  Value value_of_size(Graph& graph, int64_t size) {
    const Factors factors = factors_of(extents_, size);
    Value product = constant(graph, static_cast<double>(factors.fixed), DType::Int64);
    for (const int position : factors.extents) {
      const Extent& extent = extents_[position];
      const Value given = build(graph, loop_.graph[loop_.inputs[extent.input].node]);
      product = product * (extent.offset == 0 ? given : given + static_cast<double>(extent.offset));
    }
    return product;
  }

  const Recording& recording_;
  Loop loop_;
  Loop probe_;
  Resizer to_first_;
  Resizer to_probe_;
  std::set<Ints> lengths_;  // of each axis of each node, in both versions
  Ints taken_;
  int64_t last_witness_ = kLeastWitness;
  Extents extents_;                 // the recorded ones first, in their order
  std::vector<ComparedAxis> axes_;  // for each of those
};

}  // namespace

Recording resized(Recording recording, const Resizer& resize) {
  for (RecordedTensor& tensor : recording.tensors) {
    tensor.shape = resize(tensor.shape);
  }
  for (Call& call : recording.calls) {
    for (auto& [name, argument] : call.arguments) {
      for_each_integer(argument, [&](int64_t& number) { number = resize(number); });
    }
  }
  for (RecordedExtent& extent : recording.extents) {
    extent.witness = resize(extent.witness);
    extent.exceeded = resize(extent.exceeded);
  }
  return recording;
}

Loop lower_sized(const Recording& recording, const std::set<int>& hosted) {
  if (recording.extents.empty()) {
    return lower(recording, hosted);
  }
  Version first(recording, hosted, {});
  Version probe(recording, hosted, choose_probes(recording));
  Loop loop = Generaliser(recording, std::move(first), std::move(probe)).run();
  for (int i = count_of(recording.extents) - 1; i >= 0; --i) {
    if (recording.extents[i].is_selection) {
      loop = mask_selection(std::move(loop), i);
    }
  }
  return loop;
}

}  // namespace loopfuse
