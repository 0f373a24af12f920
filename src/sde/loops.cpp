#include "sde/loops.h"

#include <algorithm>
#include <stdexcept>

#include "ir/text.h"
#include "ode/ports.h"
#include "sde/adjoint.h"

namespace loopfuse::sde {
namespace {

Increment add_increment(Loop& loop, const Equation& equation, Method method, int64_t noises,
                        bool is_standard) {
  const ode::Field& field = equation.field;
  const Value times = loop.add_input(field.time_dtype(), {2}, Level::Step);
  const Shape shape{field.body.graph[field.state_ports()[0].node].shape[0], noises};
  const int64_t kinds = method == Method::Srk ? 2 : 1;
  const Value noise = loop.add_input(field.dtype(), joined({kinds}, shape), Level::Step);
  const auto kind = [&](int64_t which) { return reshape(slice(noise, 0, which, 1), shape); };

  Increment step{ode::entry(times, 0), ode::entry(times, 1), kind(0), kind(kinds - 1)};
  if (is_standard) {
    // The area is dt (dW / 2 + H), where H is independent of dW and has the variance dt / 12.
    step.dw = scaled(step.dw, sqrt(step.dt()));
    step.area = scaled(0.5 * step.dw + scaled(step.area, sqrt(step.dt() / 12)), step.dt());
  }
  return step;
}

Values add_states(Loop& loop, const Equation& equation, Method method) {
  const Loop& body = equation.field.body;
  std::vector<Port> like{body.inputs[1]};
  if (method == Method::ReversibleHeun) {
    like = joined(joined(like, body.outputs), like);
  }
  Values states;
  for (const Port& port : like) {
    const Node& node = body.graph[port.node];
    states.push_back(loop.add_carry(loop.add_input(node.dtype, node.shape, Level::Shared)));
  }
  return states;
}

/// The carries take the first of `results`, and their last values are the first outputs.
void close_carries(Loop& loop, const Values& results) {
  for (int i = 0; i < count_of(loop.carries); ++i) {
    loop.carries[i].next = results[i].id();
    loop.outputs.push_back({.node = loop.final_value(i).id(), .level = Level::Row});
  }
}

}  // namespace

std::vector<double> knots_between(double start, double end, double dt, bool single) {
  constexpr int64_t kMostSteps = 100'000'000;  // their times alone take most of a gigabyte
  if (!((end - start) / dt <= kMostSteps)) {
    throw std::invalid_argument(text("dt must give at most {} steps", kMostSteps));
  }
  std::vector<double> knots{start};
  while (knots.back() < end) {
    const double now = knots.back();
    const double next = single ? static_cast<float>(now) + static_cast<float>(dt) : now + dt;
    if (next <= now) {
      throw std::invalid_argument("dt is too small to advance the time; make ts float64");
    }
    knots.push_back(std::min(next, end));
  }
  return knots;
}

Loop solver_loop(const Equation& equation, Method method, int64_t noises, bool is_standard) {
  Loop loop;
  const Increment step = add_increment(loop, equation, method, noises, is_standard);
  const Values states = add_states(loop, equation, method);
  const Values next = step_by(method, equation, equation.field.add_parameters(loop), step, states);
  close_carries(loop, next);
  loop.outputs.push_back({.node = next[0].id(), .level = Level::Step});
  return remove_dead_nodes(loop);
}

Loop adjoint_loop(const Equation& equation, Method method, int64_t noises, const PortSet& wanted) {
  Loop loop;
  const Increment step = add_increment(loop, equation, method, noises, false);
  Values states = add_states(loop, equation, method);
  states = joined(states, add_states(loop, equation, method));
  const Values parameters = equation.field.add_parameters(loop);
  const Values results = adjoint_step(method, equation, parameters, wanted, step, states);
  close_carries(loop, results);
  for (const Value& gradient : std::span(results).subspan(states.size())) {
    loop.outputs.push_back({.node = gradient.id()});
  }
  return remove_dead_nodes(loop);
}

}  // namespace loopfuse::sde
