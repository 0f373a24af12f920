#include "lower/lower_sized.h"

#include <algorithm>
#include <cmath>
#include <functional>

#include "ir/error.h"
#include "ir/text.h"
#include "lower/arguments.h"
#include "lower/lower.h"
#include "lower/selections.h"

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

bool cuts_its_axis(Op op) {
  return op == Op::Slice || op == Op::Concat || op == Op::Window || op == Op::Unwindow;
}

/// Turns a loop at the front end's witnesses into one for any sizes.
class Generaliser {
 public:
  Generaliser(const Recording& recording, Loop loop, Loop probe, Resizer to_probe)
      : recording_(recording),
        recorded_(witnesses_of(recording)),
        loop_(std::move(loop)),
        probe_(std::move(probe)),
        to_probe_(std::move(to_probe)) {}

  Loop run() && {
    if (loop_.graph.size() != probe_.graph.size()) {
      throw Unsupported(
          "an operation works in another way for each length of an axis that changes");
    }
    choose_witnesses();
    loop_.graph.set_extents(extents_);
    return remove_dead_nodes(rewrite(loop_, std::bind_front(&Generaliser::generalise, this)));
  }

 private:
  /// Autodiff makes new sizes from the cuts of an axis, so witnesses are longer than such axes.
  void choose_witnesses() {
    int64_t least = kLeastWitness;
    Ints taken;
    for (Id id = 0; id < loop_.graph.size(); ++id) {
      const Node& node = loop_.graph[id];
      taken.insert(taken.end(), node.shape.begin(), node.shape.end());
      taken.insert(taken.end(), node.attributes.begin(), node.attributes.end());
      if (cuts_its_axis(node.op)) {
        const int64_t whole = loop_.graph[node.operands[0]].shape[node.axis()];
        least = std::max({least, whole, node.shape[node.axis()]});
      }
    }
    for (const RecordedExtent& extent : recording_.extents) {
      least = fresh_witness(least, taken);
      to_final_.replace(extent.witness, least);
      const auto input =
          std::ranges::find(recording_.inputs, extent.tensor, &RecordedInput::tensor);
      int position = static_cast<int>(input - recording_.inputs.begin());
      if (extent.is_selection) {
        position = count_of(loop_.inputs);
        loop_.add_input(DType::Int64, {}, Level::Step);  // until a sum of its mask replaces it
      }
      extents_.push_back({least, position, loop_.inputs.at(position).level});
    }
  }

  [[noreturn]] static void refuse(const Node& node) {
    throw Unsupported(text("a {} at line {} runs along an axis whose length changes",
                           info(node.op).name, node.origin.line));
  }

  Value generalise(Graph& graph, Node& node, Id id) {
    if (id >= probe_.graph.size()) {
      return {};
    }
    const Node& own = loop_.graph[id];
    const Node& other = probe_.graph[id];
    if (own.op != other.op || own.operands != other.operands ||
        to_probe_(own.shape) != other.shape) {
      refuse(own);
    }
    node.shape = to_final_(node.shape);
    if (node.op == Op::Constant && node.number != other.number && !std::isnan(node.number)) {
      return broadcast(cast(explain(graph, own, own.number, other.number), node.dtype), node.shape);
    }
    if (node.op == Op::Slice && has_sized_axis(own)) {
      return as_gather(graph, node, other);
    }
    if (node.op == Op::CheckIndex && to_probe_(own.attributes[0]) == other.attributes[0]) {
      node.attributes = to_final_(node.attributes);
    } else if (own.attributes != other.attributes || needs_fixed_sizes(own)) {
      refuse(own);
    }
    return {};
  }

  [[nodiscard]] bool has_sized_axis(const Node& node) const {
    return is_sized(recorded_, node.shape[node.axis()]) ||
           std::ranges::any_of(node.operands, [&](Id operand) {
             return is_sized(recorded_, loop_.graph[operand].shape[node.axis()]);
           });
  }

  [[nodiscard]] bool needs_fixed_sizes(const Node& node) const {
    if (node.op != Op::Host && node.kind() != OpKind::Routine) {
      return cuts_its_axis(node.op) && has_sized_axis(node);
    }
    const int batch_axes = node.op == Op::Host ? 0 : 1;
    const auto is_free = [&](const Node& value) {
      return is_sized(recorded_, Ints(value.shape.begin() + batch_axes, value.shape.end()));
    };
    return is_free(node) ||
           std::ranges::any_of(node.operands, [&](Id id) { return is_free(loop_.graph[id]); });
  }

  /// A run may be too short for the slice, which is then a fault.
  Value as_gather(Graph& graph, const Node& slice, const Node& other) {
    const auto attribute = [&](int position) {
      const Node integer{.op = slice.op, .dtype = DType::Int64, .origin = slice.origin};
      return explain(graph, integer, static_cast<double>(slice.attributes[position]),
                     static_cast<double>(other.attributes[position]));
    };
    const Value whole(graph, slice.operands[0]);
    const int axis = slice.axis();
    // `x[-5:]` of fewer than five entries has a length that changes, and starts at the first.
    const bool may_be_cut_short = is_sized(extents_, slice.shape[axis]);
    const Value start = may_be_cut_short ? maximum(attribute(1), 0) : attribute(1);
    const Value index = start + attribute(2) * iota(graph, slice.shape[axis]);
    Shape line(slice.rank(), 1);
    line[axis] = slice.shape[axis];
    const Value checked = reshape(check_index(index, whole.size(axis)), line);
    return gather(whole, broadcast(checked, slice.shape), axis);
  }

  /// A number of `node` that is `probed` at the probes, as a size plus a little.
  Value explain(Graph& graph, const Node& node, double number, double probed) {
    if (number == probed) {
      return constant(graph, number, DType::Int64);
    }
    const bool is_whole = number == std::floor(number) && std::abs(number) < kEndOfAnySlice;
    Ints shifts;
    for (int64_t shift = -kLargestShift; is_whole && shift <= kLargestShift; ++shift) {
      const int64_t size = static_cast<int64_t>(number) - shift;
      auto expected = static_cast<double>(to_probe_(size) + shift);
      expected = node.dtype == DType::Float32 ? static_cast<float>(expected) : expected;
      if (expected == probed) {
        shifts.push_back(shift);
      }
    }
    if (shifts.size() != 1) {
      refuse(node);
    }
    return value_of_size(graph, static_cast<int64_t>(number) - shifts[0]) +
           static_cast<double>(shifts[0]);
  }

  Value value_of_size(Graph& graph, int64_t size) {
    const Factors factors = factors_of(recorded_, size);
    Value product = constant(graph, static_cast<double>(factors.fixed), DType::Int64);
    for (const int extent : factors.extents) {
      const Id input = loop_.inputs[extents_[extent].input].node;
      product = product * build(graph, loop_.graph[input]);
    }
    return product;
  }

  const Recording& recording_;
  Extents recorded_;
  Extents extents_;  // in the same order
  Loop loop_;
  Loop probe_;
  Resizer to_probe_;
  Resizer to_final_;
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
  }
  return recording;
}

Loop lower_sized(const Recording& recording, const std::set<int>& hosted) {
  Loop loop = lower(recording, hosted);
  if (recording.extents.empty()) {
    return loop;
  }
  Resizer probes = choose_probes(recording);
  Loop probe = lower(resized(recording, probes), hosted);
  loop = Generaliser(recording, std::move(loop), std::move(probe), std::move(probes)).run();
  for (int i = count_of(recording.extents) - 1; i >= 0; --i) {
    if (recording.extents[i].is_selection) {
      loop = mask_selection(std::move(loop), i);
    }
  }
  return loop;
}

}  // namespace loopfuse
