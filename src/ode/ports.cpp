#include "ode/ports.h"

#include <algorithm>

namespace loopfuse::ode {

Value entry(Value numbers, int position) {
  return reshape(slice(numbers, numbers.rank() - 1, position, 1), {});
}

Value SolverPorts::per_lane(DType dtype, Shape shape, Level level) {
  level = field_.per_row ? std::max(level, Level::Row) : level;
  return loop_.add_input(dtype, std::move(shape), level, row_axis());
}

Values SolverPorts::like_states() {
  Values inputs;
  for (const Port& port : field_.state_ports()) {
    inputs.push_back(per_lane(field_.dtype(), field_.body.graph[port.node].shape));
  }
  return inputs;
}

Values SolverPorts::numbers(DType dtype, int count, Level level) {
  const Value input = per_lane(dtype, {1, count}, level);
  Values entries;
  for (int position = 0; position < count; ++position) {
    entries.push_back(entry(input, position));
  }
  return entries;
}

Values SolverPorts::carry(const Values& initial) {
  Values states;
  for (const Value& value : initial) {
    states.push_back(loop_.add_carry(value));
  }
  return states;
}

void SolverPorts::set_next(const Values& states, const Values& next) {
  for (size_t i = 0; i < states.size(); ++i) {
    loop_.carries[states[i].node().attributes[0]].next = next.at(i).id();
  }
}

Values SolverPorts::finals(const Values& states) {
  Values values;
  for (const Value& state : states) {
    values.push_back(loop_.final_value(static_cast<int>(state.node().attributes[0])));
  }
  return values;
}

void SolverPorts::write(const Values& values, Level level) {
  for (const Value& value : values) {
    loop_.outputs.push_back({.node = value.id(), .level = level, .row_axis = row_axis()});
  }
}

void SolverPorts::write_numbers(const Values& numbers, Level level) {
  Values columns;
  for (const Value& number : numbers) {
    columns.push_back(reshape(number, {1, 1}));
  }
  write({concat(columns, 1)}, level);
}

void SolverPorts::write_polynomials(const std::vector<Polynomial>& polynomials) {
  for (const Polynomial& polynomial : polynomials) {
    Values rows;
    for (const Value& coefficient : polynomial) {
      rows.push_back(unsqueeze(coefficient, 0));
    }
    const Shape shape{1, count_of(rows), polynomial[0].elements()};
    write({reshape(concat(rows, 0), shape)}, Level::Step);
  }
}

}  // namespace loopfuse::ode
