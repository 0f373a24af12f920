#include "api/relatives.h"

#include "api/fingerprint.h"
#include "ir/error.h"
#include "ir/text.h"
#include "lower/lower_sized.h"
#include "passes/split_rows.h"
#include "runtime/backend.h"

namespace loopfuse {
namespace {

/// All that the kernels of a step, and their messages, depend on.
std::string key_of(const Recording& recording, const std::set<int>& hosted,
                   const Backend& backend) {
  std::string key = fingerprint(recording);
  for (const RecordedTensor& tensor : recording.tensors) {
    key += text("{} {} {};", tensor.root, tensor.name.size(), tensor.name);
  }
  for (int position = 0; position < count_of(recording.calls); ++position) {
    key += text("{} {};", recording.calls[position].line, hosted.contains(position) ? "host" : "");
  }
  for (const RecordedInput& input : recording.inputs) {
    key += input.detached ? '1' : '0';
  }
  for (const RecordedExtent& extent : recording.extents) {
    key += text("{} {} {} {};", extent.witness, extent.is_selection ? -1 : extent.tensor,
                extent.exceeded, extent.excess);
  }
  return key + text("@{}", reinterpret_cast<uintptr_t>(&backend));
}

/// The inputs' axes that are dealt out among rows, for which one kernel serves anyway.
std::set<TensorAxis> row_axes_of(const LoweredStep& step) {
  const Recording& recording = step.kernel_part;
  PortSet weights;
  for (const RecordedInput& input : recording.inputs) {
    weights.push_back(recording.tensors[input.tensor].is_weight);
  }
  const Loop row = split_rows(step.loop, weights).loop;
  std::set<TensorAxis> axes;
  for (size_t i = 0; i < recording.inputs.size(); ++i) {
    const int tensor = recording.inputs[i].tensor;
    const int parts_axes = recording.tensors[tensor].dtype.starts_with("complex") ? 1 : 0;
    if (row.inputs[i].row_axis >= 0) {
      axes.emplace(tensor, row.inputs[i].row_axis - parts_axes);
    }
  }
  return axes;
}

/// The last axis of each state that a matrix from outside maps to itself, or to a few gates. That
/// is the width of a layer, whose kernels are much faster for knowing it.
std::set<TensorAxis> widths_of(const Recording& recording, const std::set<TensorAxis>& row_axes) {
  std::set<TensorAxis> widths;
  for (const RecordedInput& carry : recording.inputs) {
    const Shape& state = recording.tensors[carry.tensor].shape;
    if (carry.role != Role::Carry || state.empty()) {
      continue;
    }
    const auto is_its_matrix = [&](const RecordedInput& input) {
      const Shape& shape = recording.tensors[input.tensor].shape;
      const auto is_multiple = [&](int64_t size) { return size % state.back() == 0; };
      const bool has_rows =
          row_axes.contains({input.tensor, 0}) || row_axes.contains({input.tensor, 1});
      return input.role == Role::Invariant && shape.size() == 2 && !has_rows &&
             std::ranges::all_of(shape, is_multiple) && std::ranges::min(shape) == state.back();
    };
    if (state.back() > 1 && std::ranges::any_of(recording.inputs, is_its_matrix)) {
      widths.emplace(carry.tensor, count_of(state) - 1);
    }
  }
  return widths;
}

/// A rough count of a step's operations, in which a gather is slow and a product quick.
int64_t work_of(const Loop& loop, const Resizer& resize) {
  constexpr int64_t kPerGathered = 3;
  constexpr int64_t kProductsPerOperation = 8;
  int64_t work = 0;
  for (Id id = 0; id < loop.graph.size(); ++id) {
    const Node& node = loop.graph[id];
    const bool is_free = node.kind() == OpKind::View && node.op != Op::Window;
    const int64_t elements = node.level == Level::Step && !is_free ? resize(node.elements()) : 0;
    if (node.op == Op::Matmul) {
      work += elements * resize(loop.graph[node.operands[0]].shape.back()) / kProductsPerOperation;
    }
    work += node.op == Op::Gather ? kPerGathered * elements : elements;
  }
  return work;
}

/// Whether few of a GPU's threads would take a long axis in turn. To share a scatter or a long
/// reduction, the passes must know its length. A gather's backward is a scatter.
bool has_long_turn(const Loop& loop, const Resizer& resize) {
  constexpr int64_t kLongestScatter = 64;
  constexpr int64_t kLongestReduction = 4096;
  const auto exceeds = [&](int64_t size, int64_t most) {
    return is_sized(loop.graph.extents(), size) && resize(size) > most;
  };
  for (Id id = 0; id < loop.graph.size(); ++id) {
    const Node& node = loop.graph[id];
    if (node.op == Op::Gather || node.op == Op::Scatter) {
      const Shape& index = loop.graph[node.operands[1]].shape;
      const bool is_sorted = !is_sized(loop.graph.extents(), index) &&
                             !is_sized(loop.graph.extents(), loop.graph[node.operands[0]].shape) &&
                             !is_sized(loop.graph.extents(), node.shape);
      if (!is_sorted && resize(index[node.axis()]) > kLongestScatter) {
        return true;
      }
    } else if ((node.op == Op::Sum || node.op == Op::Max) &&
               exceeds(loop.graph[node.operands[0]].elements() / node.elements(),
                       kLongestReduction)) {
      return true;
    }
  }
  return false;
}

/// Whether the sizes leave no axis empty, and the kernels are not much slower than the step's own
/// would be. Those of a stencil are, since its slices become gathers.
bool suits(const BoundKernels& found, const Loop& own, const Backend& backend) {
  constexpr int64_t kMostSlowdown = 2;
  const Loop& loop = found.kernels->loop;
  Resizer to_given;
  Resizer to_long;  // for the sizes that change with the step
  for (const Extent& extent : own.graph.extents()) {
    to_long.replace(extent.witness, kLargestShift);
  }
  for (const Extent& extent : loop.graph.extents()) {
    const int number = extent.input - count_of(own.inputs);
    const int64_t size =
        number < 0 ? kLargestShift : std::get<int64_t>(found.numbers[number]) + extent.offset;
    if (size <= 0) {
      return false;
    }
    to_given.replace(extent.witness, size);
  }
  if (backend.is_gpu() && has_long_turn(loop, to_given)) {
    return false;
  }
  return work_of(loop, to_given) <= kMostSlowdown * work_of(own, to_long);
}

/// How many groups of numbers there are that are equal in every one of `members`.
size_t count_columns(const std::vector<Numbers>& members) {
  std::set<std::string> columns;
  for (size_t i = 0; i < members[0].size(); ++i) {
    std::string column;
    for (const Numbers& member : members) {
      column += fingerprint(std::visit([](auto number) { return Argument{number}; }, member[i]));
    }
    columns.insert(std::move(column));
  }
  return columns.size();
}

}  // namespace

BoundKernels Relatives::kernels_for(LoweredStep step, const Backend& backend) {
  const std::scoped_lock lock(mutex_);
  const Recording& recording = step.kernel_part;
  const std::string outline = key_of(outline_of(recording), step.hosted, backend);
  Family* family = families_.find(outline);
  family = family != nullptr ? family : &families_.add(outline, {});

  Fixed fixed{.all_sizes = !follows_sizes_, .axes = row_axes_of(step)};
  family->row_axes.insert(fixed.axes.begin(), fixed.axes.end());
  for (const auto& [tensor, axis] : family->row_axes) {
    if (recording.tensors[tensor].shape[axis] == 1) {
      fixed.axes.emplace(tensor, axis);  // a single row is not split
    }
  }
  fixed.axes.merge(widths_of(recording, family->row_axes));

  const std::string key = key_of(recording, step.hosted, backend);
  const Attempt* same = attempts_.find(key);
  BoundKernels found =
      same != nullptr ? BoundKernels{same->kernels, {}} : for_family(*family, step, fixed, backend);
  if (!found.kernels) {
    found.kernels =
        attempts_.add(key, {std::make_shared<LoopKernels>(std::move(step.loop))}).kernels;
  }
  family->latest = numbers_of(recording);
  family->admit(family->latest);
  return found;
}

/// Tries the most general kernels first: with sizes that are free, then tied, then fixed.
BoundKernels Relatives::for_family(const Family& family, const LoweredStep& step,
                                   const Fixed& fixed, const Backend& backend) {
  if (family.members.empty()) {
    return {};
  }
  Fixed with_differences = fixed;
  with_differences.differences = true;
  for (const Fixed& choice : {fixed, with_differences, Fixed{.all_sizes = true}}) {
    // An odd one among the members, such as a warm-up, must not spoil it for all the later ones.
    for (const auto& relatives : {family.members, std::vector<Numbers>{family.latest}}) {
      if (BoundKernels found = for_relatives(relatives, step, choice, backend);
          found.kernels && suits(found, step.loop, backend)) {
        return found;
      }
    }
  }
  return {};
}

/// Each round finds a call whose rule needs to know its numbers.
BoundKernels Relatives::for_relatives(const std::vector<Numbers>& relatives,
                                      const LoweredStep& step, Fixed fixed,
                                      const Backend& backend) {
  while (true) {
    GeneralStep general = generalise(step.kernel_part, relatives, fixed);
    if (general.numbers.empty()) {
      return {};
    }
    Attempt outcome = attempt(general.recording, step.hosted, backend);
    if (outcome.kernels || !general.calls.contains(outcome.failed_call)) {
      return {std::move(outcome.kernels), std::move(general.numbers)};
    }
    fixed.calls.insert(outcome.failed_call);
  }
}

Relatives::Attempt Relatives::attempt(const Recording& recording, const std::set<int>& hosted,
                                      const Backend& backend) {
  std::string key = key_of(recording, hosted, backend);
  if (const Attempt* known = attempts_.find(key)) {
    return *known;
  }
  Attempt outcome;
  try {
    outcome.kernels = std::make_shared<LoopKernels>(lower_sized(recording, hosted));
  } catch (const Unsupported& reason) {
    outcome.failed_call = reason.call();
  } catch (const InternalError&) {
    // The shapes no longer agree: two axes were taken to be unrelated, but one is the other less 2.
    outcome = {};
  }
  return attempts_.add(std::move(key), std::move(outcome));
}

/// One that separates no two columns adds nothing, and would only make comparisons slower.
void Relatives::Family::admit(const Numbers& numbers) {
  constexpr size_t kAlwaysKept = 2;
  const size_t before = members.size() < kAlwaysKept ? 0 : count_columns(members);
  members.push_back(numbers);
  if (count_columns(members) == before) {
    members.pop_back();
  }
}

}  // namespace loopfuse
