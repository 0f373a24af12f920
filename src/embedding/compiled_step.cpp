#include "embedding/compiled_step.h"

#include <algorithm>
#include <bit>
#include <list>
#include <mutex>

#include "cuda/device_program.h"
#include "cuda/replay.h"
#include "embedding/torch_gpu.h"
#include "ir/error.h"
#include "ir/text.h"
#include "lower/lower.h"
#include "runtime/program.h"
#include "runtime/run.h"

namespace loopfuse {
namespace {

void append(std::string& key, const Argument& argument) {
  const auto& value = argument.value;
  key += std::to_string(value.index()) + ':';
  if (const auto* truth = std::get_if<bool>(&value)) {
    key += *truth ? '1' : '0';
  } else if (const auto* whole = std::get_if<int64_t>(&value)) {
    key += std::to_string(*whole);
  } else if (const auto* real = std::get_if<double>(&value)) {
    key += std::to_string(std::bit_cast<uint64_t>(*real));
  } else if (const auto* word = std::get_if<std::string>(&value)) {
    key += std::to_string(word->size()) + ' ' + *word;
  } else if (const auto* tensor = std::get_if<TensorId>(&value)) {
    key += std::to_string(tensor->index);
  } else if (const auto* items = std::get_if<std::vector<Argument>>(&value)) {
    for (const Argument& item : *items) {
      append(key, item);
    }
  }
  key += ';';
}

/// The programs that were used last. It is bounded because a number that changes from call to
/// call makes a new recording each time.
template <class Value>
class RecentPrograms {
 public:
  Value find(const std::string& key) {
    const std::scoped_lock lock(mutex_);
    const auto found = std::ranges::find(entries_, key, &Entry::first);
    if (found == entries_.end()) {
      return nullptr;
    }
    entries_.splice(entries_.begin(), entries_, found);
    return found->second;
  }

  void add(std::string key, Value program) {
    const std::scoped_lock lock(mutex_);
    entries_.emplace_front(std::move(key), std::move(program));
    if (entries_.size() > kCapacity) {
      entries_.pop_back();
    }
  }

 private:
  using Entry = std::pair<std::string, Value>;
  static constexpr size_t kCapacity = 256;

  std::mutex mutex_;
  std::list<Entry> entries_;
};

std::vector<Buffer> buffers_of(const CompiledStep::Arrays& arrays) {
  std::vector<Buffer> buffers;
  buffers.reserve(arrays.size());
  for (const CompiledStep::Array& array : arrays) {
    buffers.push_back({.data = array.data, .strides = array.strides});
  }
  return buffers;
}

Host host_of(const CompiledStep::Resources& resources) {
  return {.parallel_for = resources.parallel_for, .threads = resources.threads};
}

cuda::Queue queue_on(const TorchGpu& gpu, const CompiledStep::Resources& resources) {
  constexpr int64_t kChunkBytes = 64 << 20;
  return {gpu.stream(), gpu.cublas(), resources.allocate, kChunkBytes, resources.graph_steps};
}

}  // namespace

struct CompiledStep::Shared {
  Shared(const Loop& loop, const std::vector<bool>& wanted, bool low_memory, const TorchGpu* gpu)
      : program(loop, wanted, low_memory), gpu(gpu) {
    if (gpu != nullptr) {
      on_gpu.emplace(program, gpu->device());
    }
  }

  void build(const Kernel& kernel) const {
    if (on_gpu) {
      on_gpu->module(kernel);
    } else {
      kernel.entries();
    }
  }

  Program program;
  const TorchGpu* gpu;
  std::optional<cuda::DeviceProgram> on_gpu;
  std::mutex mutex;
  std::map<PortSet, std::string> failures;  // of each checked kernel; empty if it passed
};

std::string fingerprint(const Call& call) {
  std::string key = call.op + (call.grad_enabled ? "(" : " no_grad(");
  for (const auto& [name, argument] : call.arguments) {
    key += name + '=';
    append(key, argument);
  }
  return key + ')' + join(call.results) + '\n';
}

std::string fingerprint(const Recording& recording) {
  std::string key;
  for (const RecordedTensor& tensor : recording.tensors) {
    key += tensor.dtype + '[' + join(tensor.shape) + ']';
  }
  for (const Call& call : recording.calls) {
    key += fingerprint(call);
  }
  for (const RecordedInput& input : recording.inputs) {
    key += text("{} {} {};", input.tensor, static_cast<int>(input.role), input.next);
  }
  return key + join(recording.outputs);
}

CompiledStep::CompiledStep(const Recording& recording, const std::vector<bool>& wanted,
                           bool low_memory, std::optional<int> gpu) {
  static RecentPrograms<std::shared_ptr<Shared>> recent;
  std::string key = fingerprint(recording) + (low_memory ? " low " : " auto ");
  for (const bool is_wanted : wanted) {
    key += is_wanted ? '1' : '0';
  }
  key += gpu ? text(" on {}", *gpu) : "";
  shared_ = recent.find(key);
  if (!shared_) {
    shared_ = std::make_shared<Shared>(lower(recording), wanted, low_memory,
                                       gpu ? &TorchGpu::open(*gpu) : nullptr);
    recent.add(std::move(key), shared_);
  }
  shared_->build(shared_->program.kernel());
}

bool CompiledStep::is_capturing(int gpu) {
  const TorchGpu& opened = TorchGpu::open(gpu);
  const cuda::Device::Scope scope(opened.device());
  return !cuda::Replay::is_possible(opened.device(), {.stream = opened.stream()});
}

void CompiledStep::check_once(const std::vector<bool>& given,
                              const std::function<void()>& check) const {
  if (!shared_->on_gpu) {
    return;
  }
  std::unique_lock lock(shared_->mutex);
  if (!shared_->failures.contains(given)) {
    lock.unlock();  // a check runs autograd, whose threads may come here too
    std::string failure;
    try {
      check();
    } catch (const BuildError& error) {
      failure = error.what();
    }
    lock.lock();
    shared_->failures[given] = failure;
  }
  if (const std::string& failure = shared_->failures[given]; !failure.empty()) {
    throw BuildError(failure);
  }
}

std::vector<bool> CompiledStep::differentiable() const { return shared_->program.differentiable(); }

std::vector<bool> CompiledStep::needed_by_backward() const {
  return shared_->program.needed_by_backward();
}

int64_t CompiledStep::tape_bytes(int64_t steps) const { return shared_->program.tape_bytes(steps); }

bool CompiledStep::forward(const Arrays& inputs, const Arrays& results, void* tape, int64_t steps,
                           const Resources& resources) const {
  const auto run = [&](const auto& program, const auto& lent) {
    program.forward(buffers_of(inputs), buffers_of(results), static_cast<char*>(tape), steps, lent);
  };
  try {
    if (shared_->on_gpu) {
      run(*shared_->on_gpu, queue_on(*shared_->gpu, resources));
    } else {
      run(shared_->program, host_of(resources));
    }
  } catch (const KernelFault&) {
    return false;
  }
  return true;
}

std::vector<int> CompiledStep::build_backward(const std::vector<bool>& given) const {
  const Program::Gradient& gradient = shared_->program.gradient(given);
  shared_->build(gradient.kernel);
  return gradient.differentiated;
}

void CompiledStep::backward(const Arrays& inputs, const Arrays& result_gradients,
                            const Arrays& input_gradients, void* tape, int64_t steps,
                            const Resources& resources) const {
  const auto run = [&](const auto& program, const auto& lent) {
    program.backward(buffers_of(inputs), buffers_of(result_gradients), buffers_of(input_gradients),
                     static_cast<char*>(tape), steps, lent);
  };
  if (shared_->on_gpu) {
    run(*shared_->on_gpu, queue_on(*shared_->gpu, resources));
  } else {
    run(shared_->program, host_of(resources));
  }
}

}  // namespace loopfuse
