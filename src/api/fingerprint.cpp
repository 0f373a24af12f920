#include "api/fingerprint.h"

#include <bit>

#include "ir/text.h"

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
  } else if (const auto* number = std::get_if<std::complex<double>>(&value)) {
    append(key, {number->real()});
    append(key, {number->imag()});
  } else if (const auto* word = std::get_if<std::string>(&value)) {
    key += std::to_string(word->size()) + ' ' + *word;
  } else if (const auto* tensor = std::get_if<TensorId>(&value)) {
    key += std::to_string(tensor->index);
  } else if (const auto* input = std::get_if<NumberId>(&value)) {
    key += std::to_string(input->index);
  } else if (const auto* items = std::get_if<std::vector<Argument>>(&value)) {
    for (const Argument& item : *items) {
      append(key, item);
    }
  }
  key += ';';
}

}  // namespace

std::string fingerprint(const Argument& argument) {
  std::string key;
  append(key, argument);
  return key;
}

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

}  // namespace loopfuse
