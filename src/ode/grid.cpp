#include "ode/grid.h"

namespace loopfuse::ode {

Loop grid_loop(const Field& field, const Tableau& tableau, const GridOptions& options) {
  Loop loop;
  SolverPorts ports(loop, field);
  const bool is_adaptive = tableau.is_adaptive();
  const Value direction = loop.add_input(DType::Float64, {}, Level::Shared);
  const Values span = ports.numbers(options.single_time ? DType::Float32 : DType::Float64,
                                    is_adaptive ? 3 : 2, Level::Step);
  const Values states = ports.carry(ports.like_states());
  const BoundField slope(field, loop, direction);

  const double inwards = options.perturb || is_adaptive ? 1 : 0;
  const Operand end_side = is_adaptive ? Operand(detach(span[2])) : Operand(-inwards);
  Values slopes;
  for (const Value& state : tableau.carries_slopes() ? states : Values()) {
    slopes.push_back(loop.add_carry(full_like(state, 0)));
  }
  const Step step = take_step(slope, tableau, {span[0], span[1], inwards, end_side}, states, slopes,
                              options.cubic);
  ports.set_next(states, step.states);
  ports.set_next(slopes, step.slopes);

  ports.write(ports.finals(states), Level::Row);
  if (options.output == Output::States) {
    ports.write(step.states, Level::Step);
  } else if (options.output == Output::Polynomials) {
    ports.write_polynomials(step.interpolants);
  }
  return loop;
}

}  // namespace loopfuse::ode
