#include "lower/arguments.h"

#include <algorithm>
#include <array>

#include "ir/text.h"

namespace loopfuse {
namespace {

using List = std::vector<Argument>;

/// `add_`, or an operator such as `__iand__`.
bool edits_first_argument(std::string_view op) {
  return op.ends_with("__") ? op.starts_with("aten::__i") : op.ends_with('_');
}

void add_tensors(std::set<int>& tensors, const Argument& argument) {
  if (const auto* tensor = std::get_if<TensorId>(&argument.value)) {
    tensors.insert(tensor->index);
  } else if (const auto* items = std::get_if<std::vector<Argument>>(&argument.value)) {
    for (const Argument& item : *items) {
      add_tensors(tensors, item);
    }
  }
}

}  // namespace

std::set<int> operands_of(const Call& call) {
  std::set<int> tensors;
  for (const auto& [name, argument] : call.arguments) {
    add_tensors(tensors, argument);
  }
  return tensors;
}

std::string_view base_name(const Call& call) {
  std::string_view name = call.op;
  if (name.starts_with("aten::")) {
    name.remove_prefix(name.find("::") + 2);
  }
  if (name.ends_with('_') && !name.ends_with("__")) {
    name.remove_suffix(1);
  }
  return name;
}

int wrap_axis(int64_t axis, int rank) {
  if (axis < -rank || axis >= rank) {
    throw Unsupported("an op along an axis of a tensor with no axes is not fused");
  }
  return static_cast<int>(axis < 0 ? axis + rank : axis);
}

Arguments::Arguments(const Call& call, TensorStore& store, Graph& graph)
    : call_(&call), store_(&store), graph_(&graph) {
  const bool in_place = edits_first_argument(call.op) && !call.arguments.empty();
  if (const auto* target = get<TensorId>(in_place ? Name(call.arguments[0].first) : "out")) {
    target_ = target->index;
  }
}

Arguments Arguments::applied_to(Value source) const {
  Arguments copy = *this;
  copy.source_ = source;
  return copy;
}

const Argument& Arguments::find(Name name) const {
  static const Argument absent;
  for (const auto& [key, argument] : call_->arguments) {
    if (key == name) {
      return argument;
    }
  }
  return absent;
}

bool Arguments::has(Name name) const { return get<std::monostate>(name) == nullptr; }

bool Arguments::has_complex() const {
  const auto is_complex_tensor = [&](int tensor) {
    return tensor >= 0 && store_->recording().tensors[tensor].dtype.starts_with("complex");
  };
  const auto is_complex_number = [](const auto& named) {
    return std::holds_alternative<std::complex<double>>(named.second.value);
  };
  return std::ranges::any_of(operands_of(*call_), is_complex_tensor) ||
         std::ranges::any_of(call_->results, is_complex_tensor) ||
         std::ranges::any_of(call_->arguments, is_complex_number);
}

DType Arguments::promoted(const std::vector<Name>& names) const {
  // Tensors with axes outrank those without, which outrank numbers. A lower rank counts only if
  // it is of a higher kind: bool, integer or float.
  std::array<DType, 3> widest{DType::Bool, DType::Bool, DType::Bool};
  for (const Name name : names) {
    if (const auto* id = get<TensorId>(name)) {
      DType& entry = widest[store_->shape(id->index).empty() ? 1 : 0];
      entry = std::max(entry, store_->dtype(id->index));
    } else if (const auto* input = get<NumberId>(name)) {
      widest[2] = std::max(widest[2], std::min(store_->dtype(input->index), DType::Float32));
    } else if (get<double>(name) != nullptr) {
      widest[2] = DType::Float32;
    } else if (get<int64_t>(name) != nullptr) {
      widest[2] = std::max(widest[2], DType::Int64);
    }
  }
  DType result = DType::Bool;
  for (const DType dtype : widest) {
    result = is_float(result) ? result : std::max(result, dtype);
  }
  return result;
}

DType Arguments::working_dtype() const {
  if (target_ < 0 || has("dtype") || is_complex(result_dtype())) {
    return result_dtype();
  }
  std::vector<Name> operands;
  for (const auto& [name, argument] : call_->arguments) {
    if (name != "out" && std::holds_alternative<TensorId>(argument.value)) {
      operands.emplace_back(name);
    }
  }
  const DType common = promoted(operands);
  return is_float(common) ? common : std::max(common, result_dtype());
}

Value Arguments::tensor(Name name) const {
  if (source_ && name == call_->arguments[0].first) {
    return source_;
  }
  if (const auto* id = get<TensorId>(name)) {
    return store_->read(id->index);
  }
  if (has(name)) {
    refuse(text("a number as `{}`", name));
  }
  return {};
}

Value Arguments::as(Name name, DType dtype) const {
  if (get<TensorId>(name) != nullptr) {
    return cast(tensor(name), dtype);
  }
  if (const auto* input = get<NumberId>(name)) {
    return cast(store_->read(input->index), dtype);
  }
  if (const auto* literal = get<std::complex<double>>(name); literal && is_complex(dtype)) {
    return make_complex(constant(*graph_, literal->real(), real_type(dtype)),
                        constant(*graph_, literal->imag(), real_type(dtype)));
  }
  return has(name) ? constant(*graph_, number(name), dtype) : Value();
}

Value Arguments::as(Name name, DType dtype, double otherwise) const {
  return has(name) ? as(name, dtype) : constant(*graph_, otherwise, dtype);
}

Value Arguments::operand(Name name, DType dtype) const {
  const Value value = as(name, dtype);
  if (!value || dtype != DType::Int64 || value.rank() > 0) {
    return value;
  }
  // Tensors with axes decide the type, and failing those, the others.
  std::array<std::string_view, 2> common{"bool", "bool"};
  for (const auto& [key, argument] : call_->arguments) {
    if (const auto* id = std::get_if<TensorId>(&argument.value); id != nullptr && key != "out") {
      const RecordedTensor& tensor = store_->recording().tensors[id->index];
      std::string_view& entry = common[tensor.shape.empty() ? 1 : 0];
      entry = promote_integers(entry, tensor.dtype);
    }
  }
  return wrap_around(value, common[0] == "bool" ? common[1] : common[0]);
}

Value Arguments::operator[](Name name) const {
  const DType dtype = working_dtype();
  if (dtype == DType::Bool) {
    refuse("bool tensors");
  }
  return operand(name, dtype);
}

std::vector<int> Arguments::tensor_ids(Name name) const {
  const auto id_of = [](const Argument& argument) {
    const auto* id = std::get_if<TensorId>(&argument.value);
    return id != nullptr ? id->index : -1;
  };
  const auto* list = get<List>(name);
  if (list == nullptr) {
    return {id_of(find(name))};
  }
  std::vector<int> ids;
  std::ranges::transform(*list, std::back_inserter(ids), id_of);
  return ids;
}

Values Arguments::tensors(Name name) const {
  Values values;
  for (const int id : tensor_ids(name)) {
    const bool absent = id < 0 || element_count(store_->shape(id)) == 0;
    values.push_back(absent ? Value() : store_->read(id));
  }
  return values;
}

double Arguments::number(Name name) const {
  const auto* real = get<double>(name);
  return real != nullptr ? *real : static_cast<double>(integer(name));
}

double Arguments::number(Name name, double otherwise) const {
  return has(name) ? number(name) : otherwise;
}

int64_t Arguments::integer(Name name) const {
  if (const auto* whole = get<int64_t>(name)) {
    return *whole;
  }
  if (const auto* truth = get<bool>(name)) {
    return *truth ? 1 : 0;
  }
  refuse(text("anything but a fixed number as `{}`", name));
}

int64_t Arguments::integer(Name name, int64_t otherwise) const {
  return has(name) ? integer(name) : otherwise;
}

std::string Arguments::string(Name name) const {
  const auto* found = get<std::string>(name);
  return found != nullptr ? *found : "";
}

Ints Arguments::integers(Name name) const {
  const auto* list = get<List>(name);
  if (list == nullptr) {
    return has(name) ? Ints{integer(name)} : Ints{};
  }
  Ints values;
  for (const Argument& item : *list) {
    const auto* whole = std::get_if<int64_t>(&item.value);
    if (whole == nullptr) {
      refuse(text("anything but fixed integers as `{}`", name));
    }
    values.push_back(*whole);
  }
  return values;
}

Ints Arguments::axes(Name name, int rank) const {
  Ints listed = rank == 0 ? Ints{} : integers(name);
  if (listed.empty()) {
    listed.resize(rank);
    std::iota(listed.begin(), listed.end(), 0);
  }
  for (int64_t& axis : listed) {
    axis = wrap_axis(axis, rank);
  }
  return listed;
}

void Arguments::refuse(std::string_view feature) const {
  throw Unsupported(text("`{}` is not fused with {}", op(), feature));
}

}  // namespace loopfuse
