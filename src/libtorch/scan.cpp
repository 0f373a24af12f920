// The first two steps run in libtorch while they are recorded. If they cannot be fused, the loop
// carries on from there, so nothing that the step does happens twice. Otherwise they are dropped
// and the kernel runs every step, which costs less than joining their results to the kernel's.

#include <algorithm>
#include <cstdlib>
#include <mutex>
#include <set>

#include "api/torch_gpu.h"
#include "cpu/backend.h"
#include "ir/error.h"
#include "ir/text.h"
#include "libtorch/fused_loop.h"
#include "libtorch/plain_loop.h"
#include "libtorch/purity.h"
#include "libtorch/rebuilds.h"
#include "toolchain/cache.h"

namespace loopfuse::detail {
namespace {

constexpr int64_t kProbedSteps = 2;

bool is_disabled() {
  const char* value = std::getenv("LOOPFUSE_DISABLE");
  return value != nullptr && *value != '\0' && std::string_view(value) != "0";
}

int64_t count_steps(const Tensors& xs, std::optional<int64_t> length) {
  for (size_t i = 0; i < xs.size(); ++i) {
    if (xs[i].dim() == 0) {
      throw std::invalid_argument(
          text("loopfuse::scan: xs[{}] needs a leading axis to scan over, but is 0-d", i));
    }
    if (length && *length != xs[i].size(0)) {
      throw std::invalid_argument(text("loopfuse::scan: there are {} steps, but xs[{}] is [{}]",
                                       *length, i, join(xs[i].sizes())));
    }
    length = xs[i].size(0);
  }
  if (!length || *length < 0) {
    throw std::invalid_argument("loopfuse::scan: with no xs, `length` must be zero or more");
  }
  return *length;
}

/// With no steps, one on zeros still has to show the shapes of the outputs.
StepResult scan_nothing(const StepFunction& step, const Tensors& init, Tensors xs) {
  for (at::Tensor& sequence : xs) {
    Shape shape = sequence.sizes().vec();
    shape[0] = 1;
    sequence = sequence.new_zeros(shape);
  }
  Tensors ys = PlainLoop(init, xs, 1, /*reverse=*/false).finish(step).second;
  for (at::Tensor& y : ys) {
    y = y.narrow(0, 0, 0);
  }
  return {copies_of(init), ys};
}

/// Throws if the scan is strict, and otherwise warns, once for each call site.
void report(const std::string& reason, const ScanOptions& options,
            const std::source_location& where) {
  const std::string message = text("{}:{}: loopfuse::scan was not fused: {}{}", where.file_name(),
                                   where.line(), reason, reason.ends_with('.') ? "" : ".");
  if (options.strict) {
    throw CaptureError(message);
  }
  static std::mutex mutex;
  static std::set<std::string> warned;
  std::unique_lock lock(mutex);
  if (warned.insert(text("{}:{}:{}", where.file_name(), where.line(), where.column())).second) {
    lock.unlock();
    TORCH_WARN(message, " It runs as a plain loop: same results, no speed-up.");
  }
}

void require_none(const std::string& obstacle) {
  if (!obstacle.empty()) {
    throw Unsupported(obstacle);
  }
}

/// Where the kernel runs. On a GPU, the step may also use tensors on the CPU, but return none.
at::Device device_of(const Probe& probe) {
  const auto on_gpu = std::ranges::find_if(probe.values, &at::Tensor::is_cuda);
  if (on_gpu == probe.values.end()) {
    return at::kCPU;
  }
  const at::Device device = on_gpu->device();
  const auto is_elsewhere = [&](const at::Tensor& tensor) { return tensor.device() != device; };
  const auto is_on_another_gpu = [&](const at::Tensor& tensor) {
    return tensor.is_cuda() && is_elsewhere(tensor);
  };
  Tensors passed_on = probe.state;
  for (const int result : probe.trace.results()) {
    passed_on.push_back(probe.values[result]);
  }
  if (std::ranges::any_of(passed_on, is_elsewhere) ||
      std::ranges::any_of(probe.values, is_on_another_gpu)) {
    throw Unsupported(text("the step works on {}, but also on another device", device.str()));
  }
  return device;
}

Flags wanted_gradients(const Tensors& inputs) {
  Flags wanted;
  for (const at::Tensor& input : inputs) {
    if (input.numel() == 0) {
      throw Unsupported("a tensor has no elements");
    }
    wanted.push_back(c10::GradMode::is_enabled() && input.requires_grad());
  }
  return wanted;
}

std::shared_ptr<const Executable> compile(const Trace& trace, at::Device device) {
  try {
    return Executable::find(trace.recording,
                            device.is_cuda() ? torch_gpu(device.index()) : cpu_backend());
  } catch (const Unsupported& reason) {
    if (reason.call() < 0) {
      throw;
    }
    const Call& call = trace.recording.calls.at(reason.call());
    throw Unsupported(text("at {}, {}", trace.describe(call), reason.what()));
  }
}

/// Advances `loop` by the probed steps, and compiles them. Throws Unsupported or BuildError.
CapturedLoop capture(const StepFunction& step, PlainLoop& loop, const Tensors& given,
                     int64_t probed, const ScanOptions& options, EscapeDetector& escapes) {
  require_none(obstacle_in_modes());
  for (const at::Tensor& tensor : given) {
    require_none(obstacle_in(tensor));
    if (tensor.is_cuda() && is_capturing(tensor.get_device())) {
      throw Unsupported("a CUDA graph is being captured, and checking a step waits for the GPU");
    }
  }
  std::vector<Probe> probes(probed);
  for (Probe& probe : probes) {
    loop.advance(
        [&](const Tensors& state, const Tensors& x) { return record(step, state, x, probe); });
    require_none(probe.obstacle);
    require_plain_autograd(probe);
    escapes.track(probe);
  }
  Probe& last = probes.back();
  require_same_steps(probes.front(), last);
  if (last.state.empty() && last.trace.recording.outputs.empty()) {
    throw Unsupported("the step has no state and no output");
  }
  const at::Device device = device_of(last);
  const Flags wanted = wanted_gradients(concatenated({given, last.captured}));
  std::shared_ptr<const Executable> executable = compile(last.trace, device);
  const Variant& variant = executable->variant({wanted, options.low_memory});
  if (!executable->outweighs_host_calls() && !options.strict) {
    const Call& call = last.trace.recording.calls[executable->split().hosted[0]];
    throw Unsupported(
        text("libtorch has to run {} at each step, and the rest is too little to gain",
             last.trace.describe(call)));
  }
  require_faithful_trace(last, !executable->split().hosted.empty());
  auto trace = std::make_shared<const Trace>(std::move(last.trace));
  return {{std::move(executable), &variant, std::move(trace), device, loop.steps()},
          std::move(last.captured)};
}

}  // namespace

StepResult scan(const StepFunction& step, bool step_is_const, const Tensors& init,
                const Tensors& xs, const ScanOptions& options, const std::source_location& where) {
  require_defined(init, "init");
  require_defined(xs, "xs");
  const int64_t steps = count_steps(xs, options.length);
  if (steps == 0) {
    return scan_nothing(step, init, xs);
  }
  PlainLoop loop(init, xs, steps, options.reverse);
  // A scan inside a step that is being recorded becomes part of that step.
  if (is_disabled() || is_recording() || (steps <= kProbedSteps && !options.strict)) {
    return loop.finish(step);
  }
  if (!step_is_const) {
    report("the step is mutable, so it may differ from one call to the next", options, where);
    return loop.finish(step);
  }

  const int64_t probed = std::min(steps, kProbedSteps);
  EscapeDetector escapes;
  std::optional<CapturedLoop> fused;
  try {
    fused = capture(step, loop, concatenated({init, xs}), probed, options, escapes);
  } catch (const Unsupported& reason) {
    report(reason.what(), options, where);
  } catch (const BuildError& error) {
    report(error.what(), options, where);
  }
  if (!fused) {
    return loop.finish(step);
  }

  loop = PlainLoop(init, xs, steps, options.reverse);  // lets go of the probed steps
  if (escapes.any_alive()) {
    report("the step stores a tensor outside itself. Return that tensor as an output", options,
           where);
  } else {
    try {
      const int64_t builds = cache_counters().compiles;
      StepResult result = run_fused(*fused, init, xs, options.reverse);
      if (cache_counters().compiles > builds) {
        note_build(text("{}:{}", where.file_name(), where.line()), fused->compiled.trace);
      }
      return result;
    } catch (const BuildError& error) {
      report(error.what(), options, where);
    }
  }
  // The step has had its effects for the probed steps, so the trace stands in for it there.
  for (int64_t i = 0; i < probed; ++i) {
    loop.advance(fused->compiled.trace->as_step(fused->captured));
  }
  return loop.finish(step);
}

}  // namespace loopfuse::detail
