#include "libtorch/trace.h"

#include <algorithm>

#include "ir/text.h"

namespace loopfuse::detail {
namespace {

c10::IValue with_tensors(const c10::IValue& literal, const Argument& argument,
                         const Tensors& values) {
  if (const auto* id = std::get_if<TensorId>(&argument.value)) {
    return values[id->index];
  }
  const auto* items = std::get_if<std::vector<Argument>>(&argument.value);
  if (items == nullptr) {
    return literal;
  }
  c10::impl::GenericList list = literal.toList().copy();
  for (size_t i = 0; i < list.size(); ++i) {
    list.set(i, with_tensors(list.get(i), (*items)[i], values));
  }
  return list;
}

void collect_operands(const Argument& argument, std::vector<int>& operands) {
  if (const auto* id = std::get_if<TensorId>(&argument.value)) {
    operands.push_back(id->index);
  } else if (const auto* items = std::get_if<std::vector<Argument>>(&argument.value)) {
    for (const Argument& item : *items) {
      collect_operands(item, operands);
    }
  }
}

void poison(const at::Tensor& tensor) {
  const auto elements = static_cast<int64_t>(tensor.storage().nbytes() / tensor.itemsize());
  tensor.as_strided({elements}, {1}, 0).view(at::kByte).fill_(0xff);
}

}  // namespace

size_t Trace::count(Role role) const {
  return std::ranges::count(recording.inputs, role, &RecordedInput::role);
}

std::vector<int> Trace::results() const {
  std::vector<int> tensors;
  for (const RecordedInput& input : recording.inputs) {
    if (input.role == Role::Carry) {
      tensors.push_back(input.next);
    }
  }
  tensors.insert(tensors.end(), recording.outputs.begin(), recording.outputs.end());
  return tensors;
}

Tensors Trace::replay(const Tensors& state, const Tensors& x, const Tensors& captured) const {
  Tensors values(recording.tensors.size());
  auto input = recording.inputs.begin();
  for (const Tensors* group : {&state, &x, &captured}) {
    for (const at::Tensor& tensor : *group) {
      values[(input++)->tensor] = tensor;
    }
  }
  for (size_t position = 0; position < dispatches.size(); ++position) {
    run(position, values);
  }
  return values;
}

void Trace::run(size_t position, Tensors& values) const {
  const Call& call = recording.calls[position];
  const Dispatch& dispatch = dispatches[position];
  std::vector<c10::IValue> stack;
  stack.reserve(call.arguments.size());
  for (size_t i = 0; i < call.arguments.size(); ++i) {
    stack.push_back(with_tensors(dispatch.literals[i], call.arguments[i].second, values));
  }
  const c10::AutoGradMode mode(call.grad_enabled && c10::GradMode::is_enabled());
  try {
    dispatch.op.callBoxed(stack);
  } catch (c10::Error& error) {
    error.add_context("in the step of loopfuse::scan, at " + describe(call));
    throw;
  }
  Tensors results = tensors_in(stack);
  std::erase_if(results, [](const at::Tensor& result) { return !result.defined(); });
  for (size_t i = 0; i < call.results.size(); ++i) {
    values[call.results[i]] = results.at(i);
  }
  if (only_allocates(call)) {
    poison(results.at(0));
  }
}

StepFunction Trace::as_step(Tensors captured) const {
  return [this, captured = std::move(captured)](const Tensors& state, const Tensors& x) {
    const Tensors values = replay(state, x, captured);
    StepResult result;
    for (size_t i = 0; i < state.size(); ++i) {
      result.first.push_back(values[recording.inputs[i].next]);
    }
    for (const int output : recording.outputs) {
      result.second.push_back(values[output]);
    }
    return result;
  };
}

std::string Trace::describe(const Call& call) const {
  std::vector<std::string> types;
  for (const int operand : operands_of(call)) {
    const RecordedTensor& tensor = recording.tensors[operand];
    types.push_back(text("{}[{}]", tensor.dtype, join(tensor.shape)));
  }
  return text("{}({})", call.op, join(types));
}

bool only_allocates(const Call& call) {
  return call.op.starts_with("aten::empty") || call.op.starts_with("aten::new_empty");
}

std::vector<int> operands_of(const Call& call) {
  std::vector<int> operands;
  for (const auto& [name, argument] : call.arguments) {
    collect_operands(argument, operands);
  }
  return operands;
}

Tensors tensors_in(c10::ArrayRef<c10::IValue> values) {
  Tensors tensors;
  for (const c10::IValue& value : values) {
    if (value.isTensor()) {
      tensors.push_back(value.toTensor());
    } else if (value.isList()) {
      const Tensors items = tensors_in(value.toListRef());
      tensors.insert(tensors.end(), items.begin(), items.end());
    }
  }
  return tensors;
}

bool is_plain_memory(const at::Tensor& tensor) {
  constexpr c10::DispatchKeySet kWrappers(
      {c10::DispatchKey::Python, c10::DispatchKey::Functionalize, c10::DispatchKey::ZeroTensor,
       c10::DispatchKey::Batched, c10::DispatchKey::FuncTorchBatched,
       c10::DispatchKey::FuncTorchGradWrapper});
  return tensor.layout() == at::kStrided && !tensor.is_nested() && tensor.has_storage() &&
         !tensor.key_set().has_any(kWrappers);
}

at::Tensor resolved(const at::Tensor& tensor) {
  const bool is_lazy = tensor.defined() && (tensor.is_conj() || tensor.is_neg());
  return is_lazy ? tensor.resolve_conj().resolve_neg() : tensor;
}

at::ScalarType kernel_dtype(at::ScalarType dtype) {
  return c10::isIntegralType(dtype, /*includeBool=*/false) ? at::kLong : dtype;
}

Buffers buffers_of(const Tensors& tensors) {
  Buffers buffers(tensors.size());
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (tensors[i].defined()) {
      buffers[i] = {tensors[i].data_ptr(), tensors[i].strides().vec(), tensors[i].is_complex()};
    }
  }
  return buffers;
}

int64_t version_of(const at::Tensor& tensor) {
  return tensor.is_inference() ? 0 : tensor._version();
}

}  // namespace loopfuse::detail
