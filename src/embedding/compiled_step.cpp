#include "embedding/compiled_step.h"

#include <algorithm>
#include <bit>
#include <list>
#include <mutex>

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
class RecentPrograms {
 public:
  std::shared_ptr<const Program> find(const std::string& key) {
    const std::scoped_lock lock(mutex_);
    const auto found = std::ranges::find(entries_, key, &Entry::first);
    if (found == entries_.end()) {
      return nullptr;
    }
    entries_.splice(entries_.begin(), entries_, found);
    return found->second;
  }

  void add(std::string key, std::shared_ptr<const Program> program) {
    const std::scoped_lock lock(mutex_);
    entries_.emplace_front(std::move(key), std::move(program));
    if (entries_.size() > kCapacity) {
      entries_.pop_back();
    }
  }

 private:
  using Entry = std::pair<std::string, std::shared_ptr<const Program>>;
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

Host host_of(const CompiledStep::Threads& threads) {
  return {.parallel_for = threads.parallel_for, .threads = threads.count};
}

}  // namespace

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
                           bool low_memory) {
  static RecentPrograms recent;
  std::string key = fingerprint(recording) + (low_memory ? " low " : " auto ");
  for (const bool is_wanted : wanted) {
    key += is_wanted ? '1' : '0';
  }
  program_ = recent.find(key);
  if (!program_) {
    program_ = std::make_shared<const Program>(lower(recording), wanted, low_memory);
    recent.add(std::move(key), program_);
  }
  program_->kernel().entries();
}

std::vector<bool> CompiledStep::differentiable() const { return program_->differentiable(); }

std::vector<bool> CompiledStep::needed_by_backward() const {
  return program_->needed_by_backward();
}

int64_t CompiledStep::tape_bytes(int64_t steps) const { return program_->tape_bytes(steps); }

bool CompiledStep::forward(const Arrays& inputs, const Arrays& results, void* tape, int64_t steps,
                           const Threads& threads) const {
  try {
    program_->forward(buffers_of(inputs), buffers_of(results), static_cast<char*>(tape), steps,
                      host_of(threads));
  } catch (const KernelFault&) {
    return false;
  }
  return true;
}

std::vector<int> CompiledStep::build_backward(const std::vector<bool>& given) const {
  const Program::Gradient& gradient = program_->gradient(given);
  gradient.kernel.entries();
  return gradient.differentiated;
}

void CompiledStep::backward(const Arrays& inputs, const Arrays& result_gradients,
                            const Arrays& input_gradients, void* tape, int64_t steps,
                            const Threads& threads) const {
  program_->backward(buffers_of(inputs), buffers_of(result_gradients), buffers_of(input_gradients),
                     static_cast<char*>(tape), steps, host_of(threads));
}

}  // namespace loopfuse
