#include "lower/lower.h"

#include <algorithm>

#include "ir/text.h"
#include "lower/custom_function.h"
#include "lower/host_call.h"
#include "lower/rules.h"
#include "lower/split_complex.h"

namespace loopfuse {
namespace {

constexpr std::string_view kCotangents = "loopfuse::cotangents";
constexpr std::string_view kCustom = "loopfuse::custom";
constexpr const char* kEmptyTensor = "tensors with no elements are not fused";

Unsupported blame(const Unsupported& reason, int call) {
  return reason.call() >= 0 ? reason : Unsupported(reason.what(), call);
}

/// The tensors whose memory a call's results could share: its first argument, or its list.
std::vector<int> sources_of(const Call& call, const Arguments& arguments) {
  if (call.arguments.empty()) {
    return {};
  }
  return arguments.tensor_ids(arguments.has("tensors") ? "tensors" : call.arguments[0].first);
}

class Lowering {
 public:
  Lowering(const Recording& recording, const std::set<int>& hosted)
      : recording_(recording), hosted_(hosted), store_(recording, loop_.graph) {}

  Loop run() && {
    for (const RecordedInput& input : recording_.inputs) {
      add_input(input);
    }
    for (position_ = 0; position_ < count_of(recording_.calls); ++position_) {
      visit(recording_.calls[position_]);
    }
    loop_.graph.set_origin({});
    connect_results();
    return remove_dead_nodes(split_complex(loop_));
  }

 private:
  void add_input(const RecordedInput& input) {
    const RecordedTensor& tensor = recording_.tensors.at(input.tensor);
    loop_.graph.set_origin({.name = tensor.name});
    const Level level = input.role == Role::Sequence ? Level::Step : Level::Shared;
    Value value =
        loop_.add_input(dtype_named(tensor.dtype).value_or(DType::Bool), tensor.shape, level);
    if (input.role == Role::Carry) {
      value = loop_.add_carry(value);
    }
    try {
      check(input.tensor, value);
      store_.define(input.tensor, input.detached ? store_.detached(value) : value);
    } catch (const Unsupported& reason) {
      store_.define_failure(input.tensor, reason);
    }
  }

  void visit(const Call& call) {
    loop_.graph.set_origin({.line = call.line});
    const Arguments arguments(call, store_, loop_.graph);
    if (arguments.op() == "_local_scalar_dense" || arguments.op() == "item" ||
        arguments.op() == "is_nonzero") {
      // The number went on as a literal, so no data flow shows what depends on it.
      if (arguments.source().level() == Level::Step) {
        throw Unsupported("a tensor that changes every step is read as a number", position_);
      }
      return;
    }
    const Rule* rule =
        arguments.has_complex() ? find_complex_rule(arguments.op()) : find_rule(arguments.op());
    try {
      refuse_byte_masks(arguments);
      if (hosted_.contains(position_)) {
        host(call, arguments);
      } else if (call.op == kCotangents) {
        define_results(call, lower_cotangents(call, position_, store_, loop_.graph));
      } else if (call.op == kCustom) {
        define_results(call, lower_custom_function(arguments, store_));
      } else if (rule == nullptr) {
        throw Unsupported(text("`{}` is not among the ops that can be fused", arguments.op()));
      } else if (rule->sharing() == Sharing::View) {
        take_views(call, arguments, *rule);
      } else if (arguments.target() >= 0) {
        edit(call, arguments, *rule);
      } else if (call.results.empty()) {
        arguments.refuse("several `out` tensors");
      } else {
        compute(call, arguments, *rule);
      }
    } catch (const Unsupported& reason) {
      fail(call, arguments, rule, blame(reason, position_));
    }
  }

  /// As an index, uint8 is a mask and not a position.
  void refuse_byte_masks(const Arguments& arguments) const {
    for (const int index :
         arguments.has("indices") ? arguments.tensor_ids("indices") : std::vector<int>{}) {
      if (index >= 0 && recording_.tensors[index].dtype == "uint8") {
        arguments.refuse("a uint8 mask");
      }
    }
  }

  void compute(const Call& call, const Arguments& arguments, const Rule& rule) {
    if (element_count(arguments.result_shape()) == 0) {
      throw Unsupported(kEmptyTensor);
    }
    const Values values = rule(arguments);
    if (rule.sharing() == Sharing::None) {
      define_results(call, values);
      return;
    }
    // `contiguous` and its like may hand back an argument, which then stays what it was.
    Call fresh = call;
    for (const int source : sources_of(call, arguments)) {
      std::ranges::replace(fresh.results, source, -1);
    }
    define_results(fresh, values);
    suspect_results(fresh, arguments);
  }

  void edit(const Call& call, const Arguments& arguments, const Rule& rule) {
    if (element_count(arguments.result_shape()) == 0 && !arguments.has("out")) {
      return;
    }
    write(call, arguments, rule(arguments).at(0));
  }

  void host(const Call& call, const Arguments& arguments) {
    const int target = arguments.target();
    if (target < 0 && call.results.empty()) {
      arguments.refuse("several `out` tensors");
    }
    const std::vector<int> results = target < 0 ? call.results : std::vector{target};
    const Values values = lower_host_call(position_, results, store_, loop_.graph);
    if (target >= 0 && !values[0]) {
      throw Unsupported(kEmptyTensor);
    }
    if (target >= 0) {
      write(call, arguments, values[0]);
      return;
    }
    define_results(call, values);
    for (const int result : results) {
      if (const int root = recording_.tensors[result].root; root != result) {
        store_.suspect_sharing(root, result);  // the kernel has a copy, where eager has a view
      }
    }
  }

  void write(const Call& call, const Arguments& arguments, Value result) {
    const Value value = wrap_around(cast(result, arguments.result_dtype()),
                                    recording_.tensors[arguments.target()].dtype);
    if (value.shape() != arguments.result_shape()) {
      arguments.refuse("a destination of another shape");
    }
    store_.write(arguments.target(), call.grad_enabled ? value : store_.detached(value),
                 call.grad_enabled, position_);
    label(arguments.target(), value);
  }

  void take_views(const Call& call, const Arguments& arguments, const Rule& rule) {
    const int parent = sources_of(call, arguments).at(0);
    const auto view = [arguments, &rule, &call](Value source, size_t which) {
      const Value result = rule(arguments.applied_to(source)).at(which);
      return call.grad_enabled ? result : detach(result);
    };
    // `squeeze_` and its like edit no memory: the tensor becomes a view of what it was.
    const bool in_place = arguments.target() >= 0;
    const std::vector<int> results = in_place ? std::vector{parent} : call.results;
    const Value source = store_.read(parent);
    for (size_t i = 0; i < results.size(); ++i) {
      if (element_count(store_.shape(results[i])) == 0) {
        store_.define_failure(results[i], Unsupported(kEmptyTensor, position_));
        continue;
      }
      const Value value = view(source, i);
      if (!in_place) {
        check(results[i], value);
        label(results[i], value);
      }
      store_.define_view(results[i], parent, value, [view, i](Value x) { return view(x, i); });
    }
  }

  void define_results(const Call& call, const Values& values) {
    for (size_t i = 0; i < call.results.size(); ++i) {
      const int tensor = call.results[i];
      if (tensor >= 0 && i < values.size() && values[i]) {
        const Value value = call.grad_enabled ? values[i] : store_.detached(values[i]);
        check(tensor, value);
        label(tensor, value);
        store_.define(tensor, wrap_around(value, recording_.tensors[tensor].dtype));
      } else if (tensor >= 0) {
        store_.define_failure(tensor, Unsupported(why_missing(call, i), position_));
      }
    }
  }

  [[nodiscard]] std::string why_missing(const Call& call, size_t result) const {
    const RecordedTensor& tensor = recording_.tensors[call.results[result]];
    if (!dtype_named(tensor.dtype)) {
      return text("tensors of dtype {} are not fused", tensor.dtype);
    }
    const std::string left_out = text("result {} of `{}` is not fused", result, base_name(call));
    return element_count(tensor.shape) == 0 ? kEmptyTensor : left_out;
  }

  /// Each result may be the memory of the argument, or of the list element, in its position.
  void suspect_results(const Call& call, const Arguments& arguments) {
    const std::vector<int> sources = sources_of(call, arguments);
    const bool is_product = arguments.op() == "einsum" && sources.size() > 1;
    if (sources.empty() || is_product || arguments.flag("copy")) {
      return;
    }
    const bool is_cast = arguments.op() == "to" || arguments.op() == "type_as";
    for (size_t i = 0; i < call.results.size(); ++i) {
      const int source = sources[std::min(i, sources.size() - 1)];
      const int result = call.results[i];
      if (source < 0 || result < 0) {
        continue;
      }
      if (!is_cast || recording_.tensors[source].dtype == recording_.tensors[result].dtype) {
        store_.suspect_sharing(source, result);
      }
    }
  }

  /// Leaves `reason` in everything that the call makes or may edit.
  void fail(const Call& call, const Arguments& arguments, const Rule* rule,
            const Unsupported& reason) {
    if (arguments.target() >= 0) {
      store_.spoil(arguments.target(), reason);
    }
    for (const auto& [name, argument] : call.arguments) {
      // Without results, an unknown call is there for its effect. Batch norm's is in no schema.
      const bool only_effects = call.results.empty() && arguments.target() < 0;
      const bool may_edit =
          (only_effects && !arguments.op().starts_with("_assert")) || name.starts_with("running_");
      for (const int tensor : may_edit ? arguments.tensor_ids(name) : std::vector<int>{}) {
        if (tensor >= 0) {
          store_.spoil(tensor, reason);
        }
      }
    }
    for (const int result : call.results) {
      if (result >= 0) {
        store_.define_failure(result, reason);
      }
    }
    if (rule == nullptr || rule->sharing() != Sharing::None) {
      suspect_results(call, arguments);
    }
  }

  /// A rule that disagrees with PyTorch about a type has missed a case, so its value is not used.
  void check(int tensor, Value value) const {
    const RecordedTensor& recorded = recording_.tensors.at(tensor);
    if (value.dtype() != store_.dtype(tensor) || value.shape() != recorded.shape) {
      throw Unsupported(text("this form of the op gives {}[{}] in PyTorch but {}[{}] when fused",
                             recorded.dtype, join(recorded.shape), name_of(value.dtype()),
                             join(value.shape())));
    }
    if (value.elements() == 0) {
      throw Unsupported(kEmptyTensor);
    }
  }

  void label(int tensor, Value value) {
    const std::string& name = recording_.tensors[tensor].name;
    if (!name.empty() && value.node().origin.name.empty()) {
      loop_.graph.rename(value.id(), name);
    }
  }

  /// Reads the tensors, or throws the reason of the earliest call that stands in the way.
  Values read_all(const std::vector<int>& tensors) {
    Values values;
    std::vector<Unsupported> failures;
    for (const int tensor : tensors) {
      try {
        values.push_back(store_.read(tensor));
      } catch (const Unsupported& reason) {
        failures.push_back(reason);
      }
    }
    if (!failures.empty()) {
      throw std::ranges::min(failures, {}, &Unsupported::call);
    }
    return values;
  }

  void connect_results() {
    std::vector<int> wanted;
    for (const RecordedInput& input : recording_.inputs) {
      if (input.role == Role::Carry) {
        wanted.push_back(input.next);
      } else if (input.role == Role::Invariant && store_.was_edited(input.tensor)) {
        read_all({input.tensor});  // a failed edit explains itself better
        throw Unsupported("a tensor from outside the loop is edited in place, but not carried");
      }
    }
    wanted.insert(wanted.end(), recording_.outputs.begin(), recording_.outputs.end());
    const Values results = read_all(wanted);

    const int carries = count_of(loop_.carries);
    for (int i = 0; i < carries; ++i) {
      const Value state = loop_.value(loop_.carries[i].state);
      const Value next = results[i];
      if (next.dtype() != state.dtype() || next.shape() != state.shape()) {
        throw Unsupported(text("a carried value changes from {}[{}] to {}[{}]",
                               name_of(state.dtype()), join(state.shape()), name_of(next.dtype()),
                               join(next.shape())));
      }
      loop_.carries[i].next = next.id();
      loop_.outputs.push_back({.node = loop_.final_value(i).id(), .level = Level::Row});
    }
    for (int i = carries; i < count_of(results); ++i) {
      loop_.outputs.push_back({.node = results[i].id(), .level = Level::Step});
    }
  }

  const Recording& recording_;
  const std::set<int>& hosted_;
  Loop loop_;
  TensorStore store_;
  int position_ = -1;  // of the call being lowered
};

}  // namespace

Loop lower(const Recording& recording, const std::set<int>& hosted) {
  return Lowering(recording, hosted).run();
}

}  // namespace loopfuse
