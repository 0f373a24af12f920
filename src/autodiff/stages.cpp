#include "autodiff/stages.h"

#include <algorithm>
#include <numeric>

namespace loopfuse {
namespace {

/// What the outputs depend on, through any number of steps.
NodeSet needed_by_outputs(const Loop& loop) {
  NodeSet needed(loop.graph.size());
  std::vector<Id> pending;
  std::ranges::transform(loop.outputs, std::back_inserter(pending), &Port::node);
  for (const Extent& extent : loop.graph.extents()) {
    pending.push_back(loop.inputs[extent.input].node);
  }
  while (!pending.empty()) {
    const Id id = pending.back();
    pending.pop_back();
    if (needed[id]) {
      continue;
    }
    needed[id] = true;
    const Node& node = loop.graph[id];
    pending.insert(pending.end(), node.operands.begin(), node.operands.end());
    if (node.op == Op::State || node.op == Op::Final) {
      const Carry& carry = loop.carries.at(node.attributes[0]);
      pending.insert(pending.end(), {carry.state, carry.initial, carry.next});
    }
  }
  return needed;
}

/// The loop without the inputs and carries that no output needs. `sources` are its inputs'.
Stage pruned(Loop loop, const std::vector<int>& sources) {
  const NodeSet needed = needed_by_outputs(loop);
  Stage stage;
  std::map<int64_t, int64_t> inputs;  // new positions, by the old
  std::map<int64_t, int64_t> carries;
  for (int i = 0; i < count_of(loop.inputs); ++i) {
    if (needed[loop.inputs[i].node]) {
      inputs.emplace(i, inputs.size());
      stage.sources.push_back(sources[i]);
    }
  }
  for (int i = 0; i < count_of(loop.carries); ++i) {
    if (needed[loop.carries[i].state]) {
      carries.emplace(i, carries.size());
    }
  }
  std::erase_if(loop.inputs, [&](const Port& port) { return !needed[port.node]; });
  std::erase_if(loop.carries, [&](const Carry& carry) { return !needed[carry.state]; });
  stage.loop = rewrite(loop, [&](Graph&, Node& node, Id) {
    if (node.op == Op::Input) {
      node.attributes = {inputs.at(node.attributes[0])};
    } else if (node.op == Op::State || node.op == Op::Final) {
      node.attributes = {carries.at(node.attributes[0]), count_of(inputs)};
    }
    return Value();
  });
  Extents extents = loop.graph.extents();
  for (Extent& extent : extents) {
    extent.input = static_cast<int>(inputs.at(extent.input));
  }
  stage.loop.graph.set_extents(std::move(extents));
  return stage;
}

/// The whole batch is one row as yet, so there is nothing to add up over rows.
Loop without_row_level(const Loop& loop) {
  Loop result = rewrite(loop, [](Graph& graph, Node& node, Id) {
    if (node.op == Op::Input && node.level == Level::Row) {
      node.level = Level::Shared;
    }
    Value sum;
    if (node.op == Op::Total && static_cast<Level>(node.attributes[0]) == Level::Row) {
      for (const Id term : node.operands) {
        sum = plus(sum, {graph, term});
      }
    }
    return sum;
  });
  for (Port& port : result.inputs) {
    port.level = result.graph[port.node].level;
  }
  return result;
}

bool ends_the_steps(const Node& node) { return node.op == Op::Total || node.op == Op::Final; }

class StageLister {
 public:
  /// The list of arrays starts with so many.
  explicit StageLister(int arrays) : arrays_(arrays) {}

  /// Returns where each output of the loop will be.
  std::vector<int> add(Loop loop, const std::vector<int>& sources) {
    std::vector<int> positions(loop.outputs.size());
    std::iota(positions.begin(), positions.end(), arrays_);
    arrays_ += count_of(positions);
    if (!positions.empty()) {
      stages_.push_back(pruned(std::move(loop), sources));
    }
    return positions;
  }

  std::vector<Stage> take() && { return std::move(stages_); }

 private:
  int arrays_;
  std::vector<Stage> stages_;
};

/// Adds the steps of `backward`, then whatever it computes from their totals. A derivative of that
/// needs the totals, which no tape holds. Returns where each output will be.
std::vector<int> add_in_two(StageLister& lister, const Loop& backward, std::vector<int> sources) {
  const Graph& graph = backward.graph;
  const NodeSet live = live_nodes(backward);
  const NodeSet is_late = downstream_of(graph, [&](Id id) { return ends_the_steps(graph[id]); });
  const auto is_for_last = [&](const Port& port) {
    return is_late[port.node] && !ends_the_steps(graph[port.node]);
  };

  Loop steps = backward;
  std::erase_if(steps.outputs, [&](const Port& port) { return is_late[port.node]; });
  const int early = count_of(steps.outputs);
  for (Id id = 0; id < graph.size(); ++id) {
    if (live[id] && ends_the_steps(graph[id])) {
      steps.outputs.push_back({.node = id, .level = graph[id].level});
    }
  }
  const std::vector<int> of_steps = lister.add(steps, sources);

  Loop last{.graph = graph, .inputs = backward.inputs, .carries = {}, .outputs = {}};
  Substitution given(last.graph);
  std::map<Id, int> ends;
  for (int i = early; i < count_of(of_steps); ++i) {
    const Id id = steps.outputs[i].node;
    given.replace(id, last.add_input(graph[id].dtype, graph[id].shape, Level::Shared));
    sources.push_back(ends[id] = of_steps[i]);
  }
  for (const Port& port : backward.outputs) {
    if (is_for_last(port)) {
      last.outputs.push_back({.node = given(port.node).id()});
    }
  }
  const std::vector<int> of_last = lister.add(last, sources);

  std::vector<int> positions;
  auto next_early = of_steps.begin();
  auto next_last = of_last.begin();
  for (const Port& port : backward.outputs) {
    if (is_for_last(port)) {
      positions.push_back(*next_last++);
    } else {
      positions.push_back(is_late[port.node] ? ends.at(port.node) : *next_early++);
    }
  }
  return positions;
}

}  // namespace

Loop with_tape(Loop loop, const PortSet& wanted) {
  for (const Id id : choose_tape(loop, wanted, Depth::Again)) {
    loop.outputs.push_back({.node = id, .level = Level::Step});
  }
  return loop;
}

GradientStages gradient_stages(const Loop& loop, const PortSet& wanted, const Given& given) {
  const std::vector<Id> tape = choose_tape(loop, wanted, Depth::Again);
  const Backward backward = differentiate(loop, wanted, given, tape, Depth::Again);
  Loop back = without_row_level(backward.loop);
  back.runs_backwards = !loop.runs_backwards;

  const int first_taped = count_of(back.inputs) - count_of(tape);
  std::vector<int> sources(back.inputs.size());
  std::iota(sources.begin(), sources.end(), 0);
  const NodeSet is_read = needed_by_outputs(back);
  GradientStages result;
  Loop filler = loop;
  filler.outputs.clear();
  for (int i = 0; i < count_of(tape); ++i) {
    sources[first_taped + i] = first_taped + count_of(filler.outputs);
    if (is_read[back.inputs[first_taped + i].node]) {
      filler.outputs.push_back({.node = tape[i], .level = Level::Step});
      result.taped.push_back(i);
    }
  }

  StageLister lister(first_taped);
  lister.add(filler, sources);
  const std::vector<int> positions = add_in_two(lister, back, sources);
  result.stages = std::move(lister).take();
  auto position = positions.begin();
  for (const int input : backward.differentiated) {
    result.gradients[input] = *position++;
  }
  for (const int input : backward.flagged) {
    result.flags[input] = *position++;
  }
  return result;
}

}  // namespace loopfuse
