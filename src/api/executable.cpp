#include "api/executable.h"

#include <algorithm>
#include <atomic>

#include "api/eager_step.h"
#include "api/fingerprint.h"
#include "api/relatives.h"
#include "derive.h"
#include "ir/error.h"
#include "ir/text.h"
#include "lower/split_step.h"
#include "runtime/driver.h"
#include "schedule/payoff.h"
#include "toolchain/compiler.h"

namespace loopfuse {

void FailureMemo::rethrow() const {
  const std::scoped_lock lock(mutex_);
  if (!reason_.empty() && toolchain_ == toolchain_settings()) {
    throw BuildError(reason_);
  }
}

void FailureMemo::attempt(const std::function<void()>& action) {
  rethrow();
  try {
    action();  // without the lock: a check runs autograd, whose threads may come here too
  } catch (const BuildInterrupted&) {
    throw;
  } catch (const NotCapturable&) {
    throw;
  } catch (const BuildError& error) {
    const std::scoped_lock lock(mutex_);
    reason_ = error.what();
    toolchain_ = toolchain_settings();
    throw;
  }
}

/// What is known about the kernels for one choice of results that have a gradient.
struct Variant::State {
  std::atomic<bool> is_trusted = false;
  FailureMemo failure;
};

Variant::Variant(const Backend& backend, const Loop& loop, VariantKey key,
                 FailureMemo& forward_failure)
    : key_(std::move(key)),
      program_(std::make_unique<Program>(backend, loop, key_.wanted, key_.low_memory, key_.rows)),
      forward_failure_(forward_failure) {
  if (std::ranges::count(differentiable(), true) > 0) {
    needed_ = program_->needed_by_backward();
  }
}

Variant::~Variant() = default;

const Flags& Variant::differentiable() const { return program_->differentiable(); }

std::map<int, std::vector<int>> Variant::host_gradients() const {
  std::map<int, std::vector<int>> gradients;
  const Loop& loop = program_->prepared().loop;
  const NodeSet active = influenced_by(loop, key_.wanted);
  for (Id id = 0; id < loop.graph.size() && !program_->has_checkpoints(); ++id) {
    const Node& node = loop.graph[id];
    if (node.op != Op::Host || !HostParts(node).is_backward()) {
      continue;
    }
    const HostParts parts(node);
    const auto position =
        std::ranges::find(parts.arguments, parts.result) - parts.arguments.begin();
    if (active[node.operands[position]]) {
      gradients[parts.call].push_back(parts.result);
    }
  }
  return gradients;
}

int64_t Variant::tape_bytes(int64_t steps, const Buffers& inputs) const {
  return program_->tape(steps, sizes_of_run(program_->prepared().loop, inputs, steps)).bytes();
}

Variant::State& Variant::state_of(const Flags& given) const {
  const std::scoped_lock lock(mutex_);
  std::unique_ptr<State>& state = states_[given];
  if (!state) {
    state = std::make_unique<State>();
  }
  return *state;
}

void Variant::check_once(const Flags& given, int64_t steps, const Trial& trial) const {
  if (program_->backend().is_gpu() && trial && !state_of(given).is_trusted) {
    check_first_run(program_->prepared().loop, given.empty() ? "values" : "gradients", steps,
                    trial);
    state_of(given).is_trusted = true;
    // A backward's race takes in its forward.
    if (!given.empty() || std::ranges::count(differentiable(), true) == 0) {
      time_first_run(steps, trial);
    }
  }
}

void Variant::prepare_forward(int64_t steps, const Trial& trial) const {
  forward_failure_.attempt([&] {
    program_->kernel().build();
    check_once({}, steps, trial);
  });
}

Differentiated Variant::prepare_backward(const Flags& given, const Flags& partial, int64_t steps,
                                         const Trial& trial) const {
  const Program::Gradient& gradient = program_->gradient({given, partial});
  state_of(given).failure.attempt([&] {
    gradient.kernel->build();
    check_once(given, steps, trial);
  });
  return {gradient.differentiated, gradient.flagged};
}

void Variant::forward(const Buffers& inputs, const Buffers& results, void* tape, int64_t steps,
                      const Resources& resources) const {
  forward_failure_.attempt(
      [&] { run_forward(*program_, inputs, results, static_cast<char*>(tape), steps, resources); });
}

void Variant::backward(const Buffers& inputs, const Buffers& result_gradients,
                       const Buffers& input_gradients, void* tape, int64_t steps,
                       const Resources& resources) const {
  Flags given(differentiable().size());
  for (size_t i = 0; i < given.size(); ++i) {
    given[i] = result_gradients.at(i).data != nullptr;
  }
  state_of(given).failure.attempt([&] {
    run_backward(*program_, inputs, result_gradients, input_gradients, static_cast<char*>(tape),
                 steps, resources);
  });
}

Executable::Executable(const Recording& recording, const Backend& backend, Relatives& relatives)
    : backend_(backend) {
  LoweredStep step = split_and_lower(recording);
  split_ = step.split;
  const auto computes = [&](int position) {
    const std::vector<int>& results = recording.calls[position].results;
    return results.empty() || recording.tensors[results[0]].root == results[0];
  };
  const int64_t hosted = has_host_calls_per_step(step.loop) ? count_of(split_.hosted) : 0;
  outweighs_host_calls_ =
      makes_up_for_host_calls(std::ranges::count_if(split_.on, computes) - hosted, hosted);
  costs_ = costs_of(step.loop, eager_step(recording, split_.on));
  auto own = std::make_shared<const Loop>(step.loop);
  BoundKernels bound = relatives.kernels_for(std::move(step), backend);
  kernels_ = std::move(bound.kernels);
  numbers_ = std::move(bound.numbers);
  if (loop().graph.extents().size() > own->graph.extents().size()) {
    at_own_sizes_ = std::move(own);
  }
}

Executable::Executable(const Loop& loop, const Backend& backend)
    : backend_(backend), kernels_(std::make_shared<LoopKernels>(loop)) {}

std::shared_ptr<const Executable> Executable::find(const Recording& recording,
                                                   const Backend& backend) {
  // Bounded, because a number that changes from call to call makes a new recording each time.
  constexpr size_t kMostKept = 256;
  static std::mutex mutex;
  static Recent<std::shared_ptr<const Executable>> recent(kMostKept);
  static Relatives relatives;

  expect(!recording.may_split, "a fingerprint leaves out what decides a split");
  std::string key = text("{}@{}", fingerprint(recording), reinterpret_cast<uintptr_t>(&backend));
  const std::scoped_lock lock(mutex);
  if (const auto* known = recent.find(key)) {
    return *known;
  }
  return recent.add(std::move(key), std::make_shared<Executable>(recording, backend, relatives));
}

const Loop& Executable::loop() const { return kernels_->loop; }

std::set<int> Executable::size_inputs() const {
  std::set<int> positions;
  for (const Extent& extent : loop().graph.extents()) {
    positions.insert(extent.input);
  }
  return positions;
}

void Executable::rethrow_failure() const { kernels_->failure.rethrow(); }

const Variant& Executable::variant(VariantKey key) const {
  key.wanted.resize(key.wanted.size() + numbers_.size());
  const std::scoped_lock lock(kernels_->mutex);
  return kernels_->variants.try_emplace(key, backend_, loop(), key, kernels_->failure)
      .first->second;
}

const StagedGradient* Executable::staged_gradient(Flags wanted, const Flags& given) const {
  if (!obstacle_to_transforms(loop()).empty() || has_opaque_backward(loop())) {
    return nullptr;
  }
  wanted.resize(loop().inputs.size());
  const std::scoped_lock lock(kernels_->mutex);
  if (const auto known = staged_.find({wanted, given}); known != staged_.end()) {
    return &known->second;
  }
  GradientStages made = derive_gradient(loop(), wanted, given);
  StagedGradient gradient{.parts = {}, .gradients = std::move(made.gradients)};
  for (const auto& [stage, sources] : made.stages) {
    gradient.parts.push_back({std::make_shared<Executable>(stage, backend_), sources, {}});
    for (const Port& port : stage.outputs) {
      const Node& node = stage.graph[port.node];
      gradient.parts.back().results.push_back({node.dtype, node.shape, port.level == Level::Step});
    }
  }
  return &staged_.try_emplace({wanted, given}, std::move(gradient)).first->second;
}

}  // namespace loopfuse
