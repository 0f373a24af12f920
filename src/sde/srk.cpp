#include "sde/srk.h"

#include "ode/step.h"

namespace loopfuse::sde {
namespace {

using ode::combine;
using ode::Weights;

/// Where one of the two functions is read in a stage.
struct Point {
  double node;
  Weights drifts;  // of the stages before it
  Weights diffusions;
};

struct Stage {
  Point drift;
  Point diffusion;
  double share;           // of its drift in the step
  Weights noise_weights;  // of its diffusion, for each of four integrals of the noise
};

const Stage kSrid2[] = {
    {{0, {}, {}}, {0, {}, {}}, 1. / 6, {-1, 1, 2, -2}},
    {{1, {1}, {}}, {0.25, {0.25}, {-0.5}}, 1. / 6, {4. / 3, -4. / 3, -4. / 3, 5. / 3}},
    {{0.5, {0.25, 0.25}, {1, 0.5}}, {1, {1}, {1}}, 2. / 3, {2. / 3, 1. / 3, -2. / 3, -2. / 3}},
    {{0, {}, {}}, {0.25, {0, 0, 0.25}, {2, -1, 0.5}}, 0, {0, 0, 0, 1}},
};

Value times(Value x, Value factor) { return x ? x * factor : x; }

}  // namespace

Value additive_srk(const BoundEquation& equation, const Increment& step, Value y) {
  const Value dt = step.dt();
  const Value mean_noise = scaled(step.area, 1 / dt);
  const Value first = scaled(equation.drift(step.start, y), dt);
  const Value probe = y + 0.75 * first + equation.noise_term(step.start + dt, y, 1.5 * mean_noise);
  const Value second = scaled(equation.drift(step.start + 0.75 * dt, probe), dt);
  return y + (first + 2 * second) / 3 +
         equation.noise_term(step.start + dt, y, step.dw - mean_noise) +
         equation.noise_term(step.start, y, mean_noise);
}

Value diagonal_srk(const BoundEquation& equation, const Increment& step, Value y) {
  const Value dt = cast(step.dt(), y.dtype());
  const Value root = cast(sqrt(step.dt()), y.dtype());
  const Value rate = cast(1 / step.dt(), y.dtype());
  const Value dw = step.dw;
  const Value mean_noise = step.area * rate;
  const std::vector<Values> integrals{{dw},
                                      {(dw * dw - dt) * (0.5 / root)},
                                      {mean_noise},
                                      {(dw * dw * dw - scaled(dw, 3 * step.dt())) * (rate / 6)}};

  std::vector<Values> drifts;
  std::vector<Values> diffusions;
  const auto state_at = [&](const Point& point, Value noise) {
    return plus(plus(y, times(combine(point.drifts, drifts, 0), dt)),
                times(combine(point.diffusions, diffusions, 0), noise));
  };
  const auto time_at = [&](const Point& point) { return step.start + point.node * step.dt(); };
  Value next = y;
  for (const Stage& stage : kSrid2) {
    const Value drift = equation.drift(time_at(stage.drift), state_at(stage.drift, mean_noise));
    const Value diffusion = reshape(
        equation.diffusion(time_at(stage.diffusion), state_at(stage.diffusion, root)), y.shape());
    drifts.push_back({drift});
    diffusions.push_back({diffusion});
    next = plus(next, stage.share == 0 ? Value() : drift * (stage.share * dt));
    next = next + diffusion * combine(stage.noise_weights, integrals, 0);
  }
  return next;
}

}  // namespace loopfuse::sde
