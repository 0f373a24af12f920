#include "runtime/host_link.h"

#include "ir/error.h"

namespace loopfuse {

HostLink::HostLink(const Schedule& schedule, const HostCall& call, const Resources& resources)
    : schedule_(schedule), call_(call) {
  const Graph& graph = schedule.loop.graph;
  const Node& node = graph[call.results[0]];
  const HostParts parts(node);
  HostRequest request{.call = parts.call, .is_backward = parts.is_backward()};
  for (size_t i = 0; i < parts.arguments.size(); ++i) {
    operands_.push_back(node.operands[i]);
    request.arguments.push_back(static_cast<int>(parts.arguments[i]));
    request.varies.push_back(graph[node.operands[i]].level == Level::Step);
  }
  for (size_t i = 0; i < parts.gradients.size(); ++i) {
    // Autodiff gives a constant zero to a result with no gradient. PyTorch must get none.
    const Id gradient = node.operands[parts.arguments.size() + i];
    if (graph[gradient].op != Op::Constant || graph[gradient].number != 0) {
      operands_.push_back(gradient);
      request.gradients.push_back(static_cast<int>(parts.gradients[i]));
    }
  }
  for (const Id result : call.results) {
    request.results.push_back(HostParts(graph[result]).result);
  }
  expect(static_cast<bool>(resources.open_host_call), "the front end makes no host calls");
  runner_ = resources.open_host_call(request);
  const Buffers buffers = runner_->operands();
  for (size_t i = 0; i < operands_.size(); ++i) {
    operand_layouts_.push_back(layout_of(buffers.at(i), {}, graph[operands_[i]]));
  }
  const Buffers results = runner_->results();
  for (size_t i = 0; i < call.results.size(); ++i) {
    result_layouts_.push_back(layout_of(results.at(i), {}, graph[call.results[i]]));
  }
}

Layout HostLink::in_kernel(std::span<const lf::Array> arrays, Id id, int64_t t) const {
  const Access& access = schedule_.accesses[id];
  const int64_t size = size_of(schedule_.loop.graph[id].dtype);
  Layout layout{.data = arrays[access.slot].at<char>(t, 0) + access.offset * size};
  for (const int64_t stride : access.strides) {
    layout.strides.push_back(stride * size);
  }
  return layout;
}

void HostLink::run(std::span<const lf::Array> arrays, int64_t t, int64_t step,
                   const Perform& perform) {
  const Graph& graph = schedule_.loop.graph;
  for (size_t i = 0; i < operands_.size(); ++i) {
    if (const Node& operand = graph[operands_[i]]; !has_run_ || operand.level == Level::Step) {
      perform(copy_of(operand_layouts_[i], in_kernel(arrays, operands_[i], t), operand, 1, 1));
    }
  }
  has_run_ = true;
  runner_->run(step);
  for (size_t i = 0; i < call_.results.size(); ++i) {
    const Id id = call_.results[i];
    perform(copy_of(in_kernel(arrays, id, t), result_layouts_[i], graph[id], 1, 1));
  }
}

}  // namespace loopfuse
