#include "events/emit_neuron.h"

#include <algorithm>
#include <cmath>
#include <sstream>

#include "autodiff/backward.h"
#include "emit/embedded.h"
#include "emit/writer.h"
#include "events/affine.h"
#include "kernels/event_abi.h"

namespace loopfuse::events {
namespace {

std::string exact_digits(double number) {
  if (std::isnan(number)) {
    return "lf::kFailed";
  }
  if (std::isinf(number)) {
    return number < 0 ? "-lf::kNever" : "lf::kNever";
  }
  std::ostringstream digits;
  digits.imbue(std::locale::classic());
  digits << std::hexfloat << number;
  return digits.str();
}

class NeuronEmitter {
 public:
  explicit NeuronEmitter(Model model)
      : model_(std::move(model)), graph_(model_.loop.graph), moving_(model_.moving_states()) {
    if (moving_.empty()) {
      moving_.push_back(0);  // spares the kernel arrays of no elements
    }
  }

  std::string emit() && {
    Ids variables;
    Ids rates;
    for (const int state : moving_) {
      variables.push_back(model_.states[state]);
      rates.push_back(model_.rates[state]);
    }
    const auto system = affine_forms(graph_, rates, variables);
    const auto conditions = affine_forms(graph_, model_.conditions, variables);
    const bool is_exact = system && conditions;

    paste({"abi.h", "vector.h", "math.h", "event_abi.h", "event_math.h"});
    if (is_exact) {
      paste({"event_exact.h"});
    } else {
      paste({"dormand_prince.h", "event_step.h", "event_tick.h", "event_solver.h"});
    }
    paste({"event_neuron.h"});
    out_.line("");
    out_.line("// The neuron. Line numbers are those of its source.");
    out_.line("namespace {");
    out_.open("struct Model");
    out_.line("using V = lf::OneLane;");
    out_.line("static constexpr int kStates = {};", model_.states.size());
    out_.line("static constexpr int kBranches = {};", model_.branches.size());
    out_.line("static constexpr int kParameters = {};", model_.parameters.size());
    out_.line("static constexpr int kConditions = {};", model_.conditions.size());
    out_.line("static constexpr int kBorders = {};", model_.borders);
    emit_flag("kAffineConditions", conditions.has_value());
    if (is_exact) {
      emit_system(*system, *conditions);
    } else {
      emit_dependence({});
    }
    emit_with_vjp("dynamics", model_.rates);
    emit_with_vjp("arrival", model_.arrival);
    emit_with_vjp("conditions", model_.conditions);
    emit_function("branches", model_.branches);
    emit_actions();
    out_.close();
    out_.line(";");
    out_.line("}  // namespace");
    out_.line("");
    out_.line("extern \"C\" const lf::NeuronKernel {} = lf::Neuron<Model, lf::{}<Model>>::kKernel;",
              lf::kNeuronSymbol, is_exact ? "ExactFlow" : "SolverFlow");
    return std::move(out_).take();
  }

 private:
  void paste(std::initializer_list<const char*> headers) {
    for (const char* header : headers) {
      out_.paste(kernel_header(header));
    }
  }

  void emit_flag(std::string_view name, bool value) {
    out_.line("static constexpr bool {} = {};", name, value ? "true" : "false");
  }

  void emit_system(const std::vector<Values>& system, const std::vector<Values>& conditions) {
    const Id zero = constant(graph_, 0, DType::Float64).id();
    Ids matrix;
    Ids normals;
    std::vector<std::string> couples;
    for (const Values& row : system) {
      for (const Value& entry : row) {
        matrix.push_back(entry ? entry.id() : zero);
        couples.emplace_back(entry ? "true" : "false");
      }
    }
    for (const Values& row : conditions) {
      for (const Value& entry : std::span(row).first(moving_.size())) {
        normals.push_back(entry ? entry.id() : zero);
      }
    }
    out_.line("static constexpr int kMoving = {};", moving_.size());
    out_.line("static constexpr int kMovingStates[] = {{}};", join(moving_));
    out_.line("static constexpr bool kCouples[] = {{}};", join(couples));
    Ids coefficients = matrix;
    coefficients.insert(coefficients.end(), normals.begin(), normals.end());
    emit_dependence(coefficients);
    emit_with_vjp("system", matrix);
    emit_function("normals", normals);
  }

  /// Tells the kernel which states make the coefficients of an affine system stale.
  void emit_dependence(const Ids& coefficients) {
    const NodeSet needed = needed_nodes(model_.function(coefficients));
    std::vector<std::string> reads;
    reads.reserve(model_.states.size());
    for (const Id id : model_.states) {
      reads.emplace_back(needed[id] ? "true" : "false");
    }
    emit_flag("kSystemReadsState", std::ranges::count(reads, "true") != 0);
    out_.line("static constexpr bool kSystemReads[] = {{}};", join(reads));
  }

  void emit_actions() {
    for (int i = 0; i < count_of(model_.actions); ++i) {
      emit_with_vjp(text("action{}", i), model_.actions[i]);
    }
    const auto dispatch = [&](std::string_view suffix, std::string_view declared,
                              std::string_view passed) {
      out_.line("");
      out_.open("static void action{}(int which, lf::Point at, {})", suffix, declared);
      for (int i = 0; i < count_of(model_.actions); ++i) {
        out_.line("if (which == {0}) action{0}{1}(at, {2});", i, suffix, passed);
      }
      out_.close();
    };
    dispatch("", "double* out", "out");
    dispatch("_vjp", "const double* given, lf::Sink sink", "given, sink");
  }

  void emit_function(const std::string& name, const Ids& outputs) {
    out_.line("");
    out_.open("LF_INLINE void {}(lf::Point at, double* out)", name);
    emit_body(model_.function(outputs));
    for (int i = 0; i < count_of(outputs); ++i) {
      out_.line("out[{}] = {}[0];", i, variable(graph_, outputs[i]));
    }
    out_.close();
  }

  void emit_with_vjp(const std::string& name, const Ids& outputs) {
    emit_function(name, outputs);
    const auto [loop, differentiated, flagged] =
        differentiate(model_.function(outputs), PortSet(model_.loop.inputs.size(), true),
                      PortSet(outputs.size(), true), {});
    out_.line("");
    out_.open("LF_INLINE void {}_vjp(lf::Point at, const double* given, lf::Sink sink)", name);
    emit_body(loop);
    for (int i = 0; i < count_of(differentiated); ++i) {
      out_.line("{} += {}[0];", input_name(differentiated[i], "sink"),
                variable(loop.graph, loop.outputs[i].node));
    }
    out_.close();
  }

  [[nodiscard]] std::string input_name(int64_t position, std::string_view owner) const {
    const int inputs = count_of(model_.loop.inputs);
    if (position >= inputs) {
      return text("given[{}]", position - inputs);
    }
    const Id id = model_.loop.inputs[position].node;
    const auto element = [&](std::string_view array, const Ids& ids) {
      return text("{}.{}[{}]", owner, array, std::ranges::find(ids, id) - ids.begin());
    };
    if (std::ranges::count(model_.weights, id) != 0) {
      return element("w", model_.weights);
    }
    const bool is_state = std::ranges::count(model_.states, id) != 0;
    return is_state ? element("x", model_.states) : element("p", model_.parameters);
  }

  static std::string variable(const Graph& graph, Id id) {
    return identifier(graph[id].origin.name, "v", id);
  }

  [[nodiscard]] std::string expression(const Graph& graph, const Node& node) const {
    std::vector<std::string> operands;
    operands.reserve(node.operands.size());
    for (const Id operand : node.operands) {
      operands.push_back(variable(graph, operand));
    }
    if (node.op == Op::Input) {
      return text("V::splat({})", input_name(node.attributes[0], "at"));
    }
    if (node.op != Op::Constant && node.op != Op::Cast) {
      return substitute(info(node.op).spelling, operands);
    }
    const std::string source =
        node.op == Op::Cast ? operands[0] : text("V::splat({})", exact_digits(node.number));
    if (node.dtype == DType::Bool) {
      return text("V::mask({} != 0)", source);
    }
    return node.op == Op::Cast ? text("lf::select({}, V::splat(1), V::splat(0))", source) : source;
  }

  void emit_body(const Loop& function) {
    const NodeSet needed = needed_nodes(function);
    int line = 0;
    for (Id id = 0; id < function.graph.size(); ++id) {
      const Node& node = function.graph[id];
      if (!needed[id]) {
        continue;
      }
      if (node.kind() != OpKind::Leaf && node.origin.line != 0 && node.origin.line != line) {
        out_.line("// line {}", line = node.origin.line);
      }
      out_.line("const auto {} = {};", variable(function.graph, id),
                expression(function.graph, node));
    }
  }

  Model model_;
  Graph& graph_;
  std::vector<int> moving_;  // the states that change between events
  Writer out_;
};

}  // namespace

std::string emit_neuron(Model model) { return NeuronEmitter(std::move(model)).emit(); }

}  // namespace loopfuse::events
