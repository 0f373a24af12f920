#include "lower/split_step.h"

#include <algorithm>
#include <set>

#include "ir/error.h"
#include "lower/arguments.h"
#include "lower/lower_sized.h"

namespace loopfuse {
namespace {

using Set = std::set<int>;

bool any_in(const Set& set, const auto& items) {
  return std::ranges::any_of(items, [&](int item) { return set.contains(item); });
}

void add_all(Set& set, const auto& items) { set.insert(items.begin(), items.end()); }

class Splitter {
 public:
  explicit Splitter(const Recording& recording) : recording_(recording), calls_(recording.calls) {
    Set changing;
    for (const RecordedInput& input : recording.inputs) {
      if (input.role == Role::Carry) {
        carries_.insert(input.tensor);
        nexts_.insert(input.next);
      }
      if (input.role != Role::Invariant) {
        changing.insert(input.tensor);
      }
    }
    for (const Call& call : calls_) {
      operands_.push_back(operands_of(call));
      if (call.target >= 0) {
        edited_.insert(root(call.target));
      }
    }
    varying_ = influenced_by(changing);
    recurrent_ = influenced_by(carries_);
  }

  LoweredStep run() {
    // Whether a call can be lowered shows only once its operands have been, so each round finds
    // one.
    while (true) {
      StepSplit split = recording_.may_split ? current_split() : whole_step();
      Set hosted;  // as positions among the kernel's calls
      for (int i = 0; i < count_of(split.on); ++i) {
        if (hosted_.contains(split.on[i])) {
          hosted.insert(i);
          split.hosted.push_back(split.on[i]);
        }
      }
      try {
        Recording part = kernel_part(split);
        Loop loop = lower_sized(part, hosted);
        return {std::move(split), std::move(part), std::move(hosted), std::move(loop)};
      } catch (const Unsupported& reason) {
        if (reason.call() < 0) {
          throw;
        }
        if (const int call = split.on.at(reason.call()); !move_out(call) && !host(call)) {
          throw Unsupported(reason.what(), call);
        }
      }
    }
  }

 private:
  [[nodiscard]] int root(int tensor) const { return recording_.tensors.at(tensor).root; }

  [[nodiscard]] Set roots_of(const auto& tensors) const {
    Set roots;
    for (const int tensor : tensors) {
      roots.insert(root(tensor));
    }
    return roots;
  }

  /// The memory, as roots, that `sources` can change within the step.
  [[nodiscard]] Set influenced_by(const auto& sources) const {
    Set roots = roots_of(sources);
    for (int i = 0; i < count_of(calls_); ++i) {
      const Call& call = calls_[i];
      if (any_in(roots, roots_of(operands_[i]))) {
        add_all(roots, roots_of(call.target < 0 ? call.results : std::vector{call.target}));
      }
    }
    return roots;
  }

  /// The call, and all that compute its operands.
  [[nodiscard]] Set with_producers(int last) const {
    Set calls{last};
    Set needed = operands_[last];
    for (int i = last - 1; i >= 0; --i) {
      if (any_in(needed, calls_[i].results)) {
        calls.insert(i);
        add_all(needed, operands_[i]);
      }
    }
    return calls;
  }

  [[nodiscard]] bool can_leave_kernel(int position) const {
    const Call& call = calls_[position];
    return call.is_movable && !call.results.empty() &&
           !any_in(edited_, roots_of(operands_[position])) &&
           !any_in(edited_, roots_of(call.results));
  }

  bool move_out(int call) {
    const Set following = influenced_by(calls_[call].results);
    const bool goes_ahead = !any_in(recurrent_, roots_of(operands_[call]));
    if (!goes_ahead && any_in(following, roots_of(nexts_))) {
      return false;
    }
    Set moved = goes_ahead ? with_producers(call) : Set{call};
    for (int i = 0; i < count_of(calls_) && !goes_ahead; ++i) {
      if (any_in(following, roots_of(calls_[i].results))) {
        moved.insert(i);
      }
    }
    if (!std::ranges::all_of(moved, [&](int position) { return can_leave_kernel(position); })) {
      return false;
    }
    add_all(goes_ahead ? ahead_ : behind_, moved);
    return true;
  }

  bool host(int call) { return calls_[call].can_be_hosted && hosted_.insert(call).second; }

  [[nodiscard]] StepSplit whole_step() const {
    StepSplit whole{.inputs = recording_.inputs, .outputs = recording_.outputs};
    whole.on.resize(calls_.size());
    std::iota(whole.on.begin(), whole.on.end(), 0);
    return whole;
  }

  [[nodiscard]] StepSplit current_split() const {
    StepSplit split{.ahead = {ahead_.begin(), ahead_.end()},
                    .behind = {behind_.begin(), behind_.end()}};
    Set made_ahead;
    Set made = carries_;
    Set read = carries_;
    Set wanted(recording_.outputs.begin(), recording_.outputs.end());
    for (int i = 0; i < count_of(calls_); ++i) {
      if (ahead_.contains(i)) {
        add_all(made_ahead, calls_[i].results);
      }
      if (behind_.contains(i)) {
        add_all(wanted, operands_[i]);
      } else if (!ahead_.contains(i)) {
        split.on.push_back(i);
        add_all(made, calls_[i].results);
        add_all(read, operands_[i]);
      }
    }
    std::ranges::copy_if(wanted, std::back_inserter(split.outputs), [&](int tensor) {
      return made.contains(tensor) || edited_.contains(tensor);
    });
    if (split.outputs.empty() && carries_.empty()) {
      throw Unsupported("the step has no operation that a kernel could run");
    }
    for (const RecordedExtent& extent : recording_.extents) {
      read.insert(extent.tensor);
    }
    add_all(read, nexts_);
    add_all(read, split.outputs);
    std::ranges::copy_if(recording_.inputs, std::back_inserter(split.inputs),
                         [&](const RecordedInput& input) { return read.contains(input.tensor); });
    for (const int tensor : made_ahead) {
      if (read.contains(tensor)) {
        const bool varies = varying_.contains(root(tensor));
        split.inputs.push_back({tensor, varies ? Role::Sequence : Role::Invariant});
      }
    }
    return split;
  }

  [[nodiscard]] Recording kernel_part(const StepSplit& split) const {
    Recording part{recording_.tensors, {}, split.inputs, split.outputs, recording_.splits_ties};
    part.extents = recording_.extents;
    Set used;
    for (const RecordedInput& input : split.inputs) {
      used.insert(input.tensor);
    }
    for (const int position : split.on) {
      part.calls.push_back(calls_[position]);
      add_all(used, calls_[position].results);
      add_all(used, operands_[position]);
    }
    // Steps that differ only in the other tensors can share a kernel.
    for (int tensor = 0; tensor < count_of(part.tensors); ++tensor) {
      if (!used.contains(tensor) && !part.tensors[tensor].is_weight) {
        part.tensors[tensor].shape.clear();
      }
    }
    return part;
  }

  const Recording& recording_;
  const std::vector<Call>& calls_;
  std::vector<Set> operands_;         // of each call
  Set carries_, nexts_;               // tensors
  Set edited_, varying_, recurrent_;  // roots
  Set ahead_, behind_, hosted_;       // calls
};

}  // namespace

LoweredStep split_and_lower(const Recording& recording) { return Splitter(recording).run(); }

}  // namespace loopfuse
