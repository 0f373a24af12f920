#include "libtorch/recorder.h"

#include <ATen/SequenceNumber.h>
#include <ATen/record_function.h>
#include <torch/version.h>

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "ir/text.h"
#include "libtorch/plain_loop.h"

namespace loopfuse::detail {
namespace {

using Names = std::initializer_list<std::string_view>;

/// Ops that give no tensor, and read only shapes and types.
const Names kQueries = {"aten::result_type",  "aten::is_floating_point",
                        "aten::is_signed",    "aten::is_same_size",
                        "aten::is_conj",      "aten::is_neg",
                        "aten::is_inference", "aten::stride",
                        "aten::is_pinned"};

/// Ops whose results have a shape that depends on values. Others, such as masks, call these.
const Names kValueShaped = {
    "aten::nonzero",      "aten::masked_select",    "aten::bincount", "aten::_unique",
    "aten::_unique2",     "aten::unique_dim",       "aten::one_hot",  "aten::unique_consecutive",
    "aten::tensor_split", "aten::repeat_interleave"};

bool is_among(const Names& names, std::string_view name) {
  return std::ranges::find(names, name) != names.end();
}

/// For three of those ops, an argument says whether the values decide the shape.
bool is_value_shaped(const at::RecordFunction& event) {
  const std::string_view name = event.name();
  if (!is_among(kValueShaped, name)) {
    return false;
  }
  const auto inputs = event.inputs();
  if (name == "aten::one_hot") {
    return inputs[1].toInt() < 0;
  }
  if (name == "aten::tensor_split" || name == "aten::repeat_interleave") {
    return inputs[1].isTensor() || inputs[1].isNone();
  }
  return true;
}

std::string dtype_name(at::ScalarType dtype) {
  return std::string(c10::getDtypeNames(dtype).first);
}

/// What an integer argument stands for: dtypes, layouts and memory formats travel as integers.
c10::TypeKind kind_of(const c10::Argument& parameter) {
  const c10::TypePtr& type = parameter.real_type();
  const auto* optional = type->castRaw<c10::OptionalType>();
  return optional != nullptr ? optional->getElementType()->kind() : type->kind();
}

c10::IValue without_tensors(const c10::IValue& value) {
  if (value.isTensor() && value.toTensor().defined()) {
    return at::Tensor();
  }
  if (!value.isList()) {
    return value;
  }
  c10::impl::GenericList list = value.toList().copy();
  for (size_t i = 0; i < list.size(); ++i) {
    list.set(i, without_tensors(list.get(i)));
  }
  return list;
}

bool returns_its_target(const c10::FunctionSchema& schema) {
  return std::ranges::any_of(schema.returns(), [](const c10::Argument& result) {
    return result.alias_info() != nullptr && result.alias_info()->isWrite();
  });
}

const void* memory_of(const at::Tensor& tensor) {
  return tensor.has_storage() ? tensor.storage().unsafeGetStorageImpl() : nullptr;
}

bool have_same_layout(const at::Tensor& a, const at::Tensor& b) {
  return a.scalar_type() == b.scalar_type() && a.sizes() == b.sizes() &&
         a.strides() == b.strides() && a.storage_offset() == b.storage_offset();
}

bool autograd_is_on() {
  return c10::GradMode::is_enabled() &&
         !c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::AutogradFunctionality);
}

/// Whether it does the same on copies of its tensors, and has dense gradients.
bool can_be_hosted(const c10::OperatorHandle& op, const Call& call) {
  const auto is_obstacle = [](const auto& named) {
    const auto& [name, argument] = named;
    const auto* flag = std::get_if<bool>(&argument.value);
    const bool is_sparse = name.starts_with("sparse") && flag != nullptr && *flag;
    // Batch norm edits these, though its schema does not say so.
    return is_sparse || (name.starts_with("running_") && argument.value.index() != 0);
  };
  const bool edits_unseen = op.schema().is_mutable() && !returns_its_target(op.schema());
  return !op.hasTag(at::Tag::nondeterministic_seeded) && !edits_unseen &&
         !call.op.starts_with("aten::as_strided") &&
         std::ranges::none_of(call.arguments, is_obstacle);
}

class Recorder;
thread_local Recorder* active_recorder = nullptr;

class Recorder {
 public:
  Recorder(Probe& probe, const Tensors& state, const Tensors& x)
      : probe_(probe), recording_(probe.trace.recording) {
    recording_.splits_ties =
        std::pair(TORCH_VERSION_MAJOR, TORCH_VERSION_MINOR) >= std::pair(2, 14);
    add_inputs(state, Role::Carry, "state");
    add_inputs(x, Role::Sequence, "x");
    callback_ = at::addThreadLocalCallback(
        at::RecordFunctionCallback(on_start, on_end)
            .needsInputs(true)
            .needsOutputs(true)
            .scopes({at::RecordScope::FUNCTION, at::RecordScope::BACKWARD_FUNCTION}));
    active_recorder = this;
  }
  ~Recorder() {
    active_recorder = nullptr;
    at::removeCallback(callback_);
  }
  Recorder(const Recorder&) = delete;
  Recorder& operator=(const Recorder&) = delete;

  /// The call that threw, if one did.
  [[nodiscard]] const std::string& failed_call() const { return failed_call_; }

  void finish(const StepResult& result) {
    note_foreign_nodes();
    const size_t carries = std::min(result.first.size(), probe_.state.size());
    for (size_t i = 0; i < carries; ++i) {
      const int next = id_of(result.first[i]);
      recording_.inputs[i].next = next;
    }
    for (const at::Tensor& output : result.second) {
      recording_.outputs.push_back(id_of(output));
    }
    for (size_t i = 0; i < versions_.size(); ++i) {
      if (version_of(probe_.captured[i]) != versions_[i]) {
        refuse("the step edits a captured tensor in place. Make that tensor part of the state");
      }
    }
  }

 private:
  static std::unique_ptr<at::ObserverContext> on_start(const at::RecordFunction& event) {
    notify(&Recorder::enter, event);
    return nullptr;
  }

  static void on_end(const at::RecordFunction& event, at::ObserverContext* /*context*/) {
    notify(&Recorder::leave, event);
  }

  /// libtorch would swallow an exception, and leave a hole in the trace.
  static void notify(void (Recorder::*handler)(const at::RecordFunction&),
                     const at::RecordFunction& event) {
    if (active_recorder == nullptr) {
      return;  // a task on another thread inherited the callback
    }
    try {
      (active_recorder->*handler)(event);
    } catch (const std::exception& error) {
      active_recorder->refuse(text("{} could not be recorded: {}", event.name(), error.what()));
    }
  }

  void enter(const at::RecordFunction& event) {
    if (event.scope() == at::RecordScope::BACKWARD_FUNCTION) {
      refuse("the step runs autograd itself");
    }
    const std::optional<c10::OperatorName> name = event.operator_name();
    if (!name) {
      return;  // a label for the profiler
    }
    if (depth_++ == 0) {
      begin_call(c10::Dispatcher::singleton().findOp(*name).value(), event.inputs());
    }
    if (call_varies_ && is_value_shaped(event)) {
      refuse_call("gives a shape that depends on values. Use torch::where instead");
    }
  }

  void leave(const at::RecordFunction& event) {
    if (!event.operator_name() || --depth_ > 0) {
      return;
    }
    next_node_ = at::sequence_number::peek();
    if (std::uncaught_exceptions() > exceptions_) {
      failed_call_ = probe_.trace.describe(call_);
      refuse_call("threw an exception");
    } else if (probe_.obstacle.empty()) {
      end_call(event.outputs());
    }
  }

  void begin_call(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> inputs) {
    note_foreign_nodes();
    refuse(obstacle_in_modes());
    failed_call_.clear();
    call_ = {.op = op.schema().name(), .grad_enabled = autograd_is_on()};
    dispatch_.emplace(Dispatch{op, {}});
    call_.arguments.reserve(inputs.size());
    dispatch_->literals.reserve(inputs.size());
    for (size_t i = 0; i < inputs.size(); ++i) {
      const c10::Argument& parameter = op.schema().arguments().at(i);
      call_.arguments.emplace_back(parameter.name(), to_argument(inputs[i], parameter));
      dispatch_->literals.push_back(without_tensors(inputs[i]));
    }
    call_varies_ = op.hasTag(at::Tag::nondeterministic_seeded) ||
                   std::ranges::any_of(operands_of(call_), [this](int operand) {
                     return varying_.contains(memory_of(probe_.values[operand]));
                   });
    call_.can_be_hosted = can_be_hosted(op, call_);
    if (!call_.op.starts_with("aten::") && op.schema().is_mutable()) {
      refuse_call("is a custom op that edits its arguments");
    } else if (op.hasTag(at::Tag::inplace_view)) {
      refuse_call("changes a tensor's shape or history in place. Use the form without `_`");
    }
  }

  void end_call(const std::vector<c10::IValue>& outputs) {
    Tensors results = tensors_in(outputs);
    std::erase_if(results, [](const at::Tensor& result) { return !result.defined(); });
    if (results.empty()) {
      // A number from a captured tensor is safe, because every scan records its step anew.
      if (outputs.empty()) {
        refuse_call("is there for its side effect");
      } else if (call_varies_ && !is_among(kQueries, call_.op)) {
        refuse_call("reads a value that changes from step to step. Use torch::where instead");
      }
      return;
    }
    const c10::FunctionSchema& schema = dispatch_->op.schema();
    if (returns_its_target(schema)) {
      call_.target = results.size() == 1 ? id_of(results[0]) : -1;
    } else {
      if (results.size() == 1 && ids_.contains(results[0].unsafeGetTensorImpl())) {
        return;  // `to` and its like, with nothing to do
      }
      for (const at::Tensor& result : results) {
        const auto known = ids_.find(result.unsafeGetTensorImpl());
        call_.results.push_back(known != ids_.end() ? known->second : add_tensor(result));
      }
    }
    if (call_varies_) {
      for (const at::Tensor& result : results) {
        varying_.insert(memory_of(result));
      }
    }
    recording_.calls.push_back(std::move(call_));
    probe_.trace.dispatches.push_back(std::move(*dispatch_));
  }

  Argument to_argument(const c10::IValue& value, const c10::Argument& parameter) {
    if (value.isTensor()) {
      return value.toTensor().defined() ? Argument{TensorId{id_of(value.toTensor())}} : Argument{};
    }
    if (value.isList()) {
      std::vector<Argument> items;
      for (const c10::IValue& item : value.toListRef()) {
        items.push_back(to_argument(item, parameter));
      }
      // One number stands for all of an `int[2]`.
      if (items.size() == 1 && parameter.N().value_or(1) > 1) {
        items.resize(*parameter.N(), Argument(items[0]));
      }
      return {std::move(items)};
    }
    if (value.isInt()) {
      switch (kind_of(parameter)) {
        case c10::TypeKind::ScalarTypeType:
          return {dtype_name(value.toScalarType())};
        case c10::TypeKind::LayoutType:
        case c10::TypeKind::MemoryFormatType:
          return {};
        default:
          return {value.toInt()};
      }
    }
    if (value.isBool()) {
      return {value.toBool()};
    }
    if (value.isDouble()) {
      return {value.toDouble()};
    }
    if (value.isComplexDouble()) {
      return {std::complex<double>(value.toComplexDouble())};
    }
    if (value.isString()) {
      return {value.toStringRef()};
    }
    if (!value.isNone() && !value.isDevice()) {
      refuse(text("{} is given a {} as `{}`", call_.op, value.tagKind(), parameter.name()));
    }
    return {};
  }

  void add_inputs(const Tensors& tensors, Role role, const char* name) {
    for (size_t i = 0; i < tensors.size(); ++i) {
      recording_.inputs.push_back({.tensor = add_tensor(tensors[i]), .role = role});
      recording_.tensors.back().name = name + std::to_string(i);
      varying_.insert(memory_of(tensors[i]));
    }
  }

  int add_tensor(const at::Tensor& tensor) {
    refuse(obstacle_in(tensor));
    const int id = count_of(probe_.values);
    const int root = roots_.try_emplace(memory_of(tensor), id).first->second;
    ids_.emplace(tensor.unsafeGetTensorImpl(), id);
    probe_.values.push_back(tensor);  // alive, so that no other tensor takes its address
    recording_.tensors.push_back({.dtype = dtype_name(tensor.scalar_type()),
                                  .shape = tensor.is_nested() ? Shape{} : tensor.sizes().vec(),
                                  .root = root});
    return id;
  }

  /// A tensor that no recorded call made is a captured one.
  int id_of(const at::Tensor& tensor) {
    if (!tensor.defined()) {
      return -1;  // the loop reports it
    }
    if (const auto known = ids_.find(tensor.unsafeGetTensorImpl()); known != ids_.end()) {
      return known->second;
    }
    const void* memory = memory_of(tensor);
    if (memory != nullptr && roots_.contains(memory) && !captured_memory_.contains(memory)) {
      return add_shallow_copy(tensor);
    }
    captured_memory_.insert(memory);
    const int id = add_tensor(tensor);
    recording_.inputs.push_back({.tensor = id, .role = Role::Invariant});
    // libtorch has no type for parameters. Data that needs a gradient tends to have more axes.
    recording_.tensors[id].is_weight =
        tensor.requires_grad() && tensor.is_leaf() && tensor.dim() <= 2;
    probe_.captured.push_back(tensor);
    versions_.push_back(version_of(tensor));
    return id;
  }

  /// `torch::zeros` and its like wrap their result without an ATen call, as `data()` does.
  int add_shallow_copy(const at::Tensor& copy) {
    const auto found = std::ranges::find_if(probe_.values, [&copy](const at::Tensor& tensor) {
      return memory_of(tensor) == memory_of(copy) && have_same_layout(tensor, copy);
    });
    if (found == probe_.values.end()) {
      refuse("the step makes a view of a tensor without an ATen call");
    }
    const TensorId source{static_cast<int>(found - probe_.values.begin())};
    const int id = add_tensor(copy);
    recording_.calls.push_back(
        {.op = "aten::detach", .arguments = {{"self", {source}}}, .results = {id}});
    probe_.trace.dispatches.push_back(
        {c10::Dispatcher::singleton().findSchemaOrThrow("aten::detach", ""), {at::Tensor()}});
    return id;
  }

  /// Autograd numbers its nodes. One made between two ATen calls is a custom function's.
  void note_foreign_nodes() {
    probe_.has_custom_function |= at::sequence_number::peek() != next_node_;
  }

  void refuse(const std::string& reason) {
    if (probe_.obstacle.empty()) {
      probe_.obstacle = reason;
    }
  }

  void refuse_call(const char* reason) { refuse(probe_.trace.describe(call_) + " " + reason); }

  Probe& probe_;
  Recording& recording_;
  const at::RecordFunctionGuard enabled_{true};
  at::CallbackHandle callback_ = 0;
  std::unordered_map<const c10::TensorImpl*, int> ids_;
  std::unordered_map<const void*, int> roots_;  // the first recorded tensor in each memory
  std::unordered_set<const void*> captured_memory_;
  std::unordered_set<const void*> varying_;  // memory whose values may differ at another step
  std::vector<int64_t> versions_;            // of each captured tensor, when it was first used
  uint64_t next_node_ = at::sequence_number::peek();
  int exceptions_ = std::uncaught_exceptions();
  std::string failed_call_;

  // The outermost call in progress.
  int depth_ = 0;
  Call call_;
  std::optional<Dispatch> dispatch_;
  bool call_varies_ = false;
};

}  // namespace

StepResult record(const StepFunction& step, const Tensors& state, const Tensors& x, Probe& probe) {
  {
    const c10::NoGradGuard no_grad;
    probe.state = copies_of(state);
    probe.x = copies_of(x);
  }
  Recorder recorder(probe, state, x);
  try {
    StepResult result = step(state, x);
    recorder.finish(result);
    return result;
  } catch (c10::Error& error) {
    if (!recorder.failed_call().empty()) {
      error.add_context("in the step of loopfuse::scan, at " + recorder.failed_call());
    }
    throw;
  }
}

bool is_recording() { return active_recorder != nullptr; }

std::string obstacle_in(const at::Tensor& tensor) {
  if (!tensor.is_cpu() && !tensor.is_cuda()) {
    return text("a tensor is on {}, and only CPU and CUDA tensors are fused",
                tensor.device().str());
  }
  if (!is_plain_memory(tensor) || tensor.unsafeGetTensorImpl()->is_wrapped_number()) {
    return "a tensor is sparse, nested or wrapped, and only dense tensors are fused";
  }
  if (tensor._fw_grad(/*level=*/0).defined()) {
    return "a tensor has a forward-mode gradient";
  }
  return {};
}

std::string obstacle_in_modes() {
  if (!c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::AutocastCPU) ||
      !c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::AutocastCUDA)) {
    return "autocast is enabled";
  }
  if (c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::Tracer) ||
      c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::Python)) {
    return "a tracer or a dispatch mode is watching, and would not see a kernel's work";
  }
  return {};
}

}  // namespace loopfuse::detail
