#pragma once

#include "ode/ports.h"

namespace loopfuse::ode {

enum class Status : uint8_t {
  Fresh,
  Running,
  Jumped,  // the slopes must be evaluated again, beyond the jump
  Finished,
  Underflow,
  NotFinite,
  TooManySteps,
};

struct SearchOptions {
  /// With States, none are written per step, but the last ones are interpolated to the very end.
  Output output = Output::Nothing;
  bool cubic = false;        // as in GridOptions
  bool perturb = false;      // likewise
  int measured = 0;          // how many of the states count towards the error
  int64_t marks = 1;         // the length of each table of times
  bool per_element = false;  // whether tolerances are shaped like the states
};

/// A loop that chooses its own steps. Each iteration attempts one; a lane that has stopped idles.
/// It is not differentiable: `grid_loop` goes over the accepted steps again for that.
///
/// Inputs:
///  - settings: direction, end, min_step, max_step, safety, ifactor, dfactor, max_num_steps,
///    rtol, atol;
///  - marks, (3, marks), padded with infinity: step_t, jump_t, and the times at which
///    max_num_steps starts to count afresh;
///  - progress, (lanes, 5): time, next step (NaN to choose a first one), Status, evaluations, and
///    attempts since the last mark;
///  - the states, then their slopes, which a Fresh lane ignores;
///  - if `per_element`, the rtol of each state, then the atol of each;
///  - the parameters of the field, then those of the event.
///
/// Outputs: progress, states and slopes to resume from; per attempt, (lanes, 3) with its start, the
/// time reached, and the side that the step's end was nudged to, or 0 if it was not accepted; then
/// `options.output`.
///
/// The solve also ends at the first step after which `event`, if given, is not positive.
Loop search_loop(const Field& field, const Field* event, const Tableau& tableau,
                 const SearchOptions& options);

/// Halves, at each iteration, the interval of one step in which `event` stops being positive.
///
/// Inputs: the direction, start and end, as one vector; each state's polynomial, with `terms`
/// coefficients; the event's parameters. Output: the middle of what remains.
Loop bisection_loop(const Field& event, int terms);

}  // namespace loopfuse::ode
