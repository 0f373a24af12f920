#include "ode/search.h"

#include <limits>
#include <optional>

#include "passes/simplify.h"

namespace loopfuse::ode {
namespace {

constexpr DType kTime = DType::Float64;
constexpr double kInfinity = std::numeric_limits<double>::infinity();

constexpr double code(Status status) { return static_cast<double>(status); }

Value is_finite(Value x) { return abs(x) < kInfinity; }

Values choose(Value condition, const Values& yes, const Values& no) {
  Values chosen;
  for (size_t i = 0; i < yes.size(); ++i) {
    chosen.push_back(where(condition, yes[i], no[i]));
  }
  return chosen;
}

struct Settings {
  explicit Settings(Loop& loop) {
    const auto all = {&direction, &end,       &min_step,     &max_step, &safety,
                      &growth,    &shrinkage, &max_attempts, &rtol,     &atol};
    const Value input = loop.add_input(kTime, {count_of(all)}, Level::Shared);
    int position = 0;
    for (Value* setting : all) {
      *setting = entry(input, position++);
    }
  }

  Value direction, end, min_step, max_step, safety, growth, shrinkage, max_attempts, rtol, atol;
};

struct Progress {
  static constexpr int kCount = 5;
  static Progress from(const Values& v) { return {v[0], v[1], v[2], v[3], v[4]}; }
  [[nodiscard]] Values values() const { return {time, width, status, evaluations, attempts}; }

  Value time, width, status, evaluations, attempts;
};

enum class Marks : uint8_t { Steps, Jumps, Outputs };

class SearchBuilder {
 public:
  SearchBuilder(const Field& field, const Field* event, const Tableau& tableau,
                const SearchOptions& options)
      : tableau_(tableau),
        options_(options),
        part_axes_(field.part_axes),
        ports_(loop_, field),
        settings_(loop_),
        marks_(loop_.add_input(kTime, {3, options.marks}, Level::Shared)),
        now_(Progress::from(ports_.numbers(kTime, Progress::kCount))),
        states_(ports_.like_states()),
        slopes_(ports_.like_states()),
        rtol_(tolerances(field, settings_.rtol)),
        atol_(tolerances(field, settings_.atol)),
        field_(field, loop_, settings_.direction) {
    if (event != nullptr) {
      event_.emplace(*event, loop_, settings_.direction);
    }
  }

  Loop build() && {
    if (tableau_.is_adaptive()) {
      start_fresh_lanes();
    }
    now_.status = where(is(Status::Fresh), code(Status::Running), now_.status);
    now_ = Progress::from(ports_.carry(now_.values()));
    states_ = ports_.carry(states_);
    slopes_ = ports_.carry(slopes_);
    ports_.write_numbers(ports_.finals(now_.values()), Level::Row);
    ports_.write(ports_.finals(states_), Level::Row);
    ports_.write(ports_.finals(slopes_), Level::Row);
    attempt();
    return simplify(loop_);  // a custom backward would tie the first slopes to the steps
  }

 private:
  Values tolerances(const Field& field, Value shared) {
    return options_.per_element ? ports_.like_states()
                                : Values(field.states, cast(shared, field.dtype()));
  }

  [[nodiscard]] Value is(Status status) const { return equal(now_.status, code(status)); }

  [[nodiscard]] Value next_mark(Marks table) const {
    const Value times = slice(marks_, 0, static_cast<int64_t>(table), 1);
    return -reshape(max(where(times > now_.time, -times, -kInfinity), {1}), {});
  }

  [[nodiscard]] Value magnitude(const Values& states, int state) const {
    const Value x = states[state];
    return state < count_of(part_axes_) ? sqrt(sum(x * x, {part_axes_[state]})) : abs(x);
  }

  /// The largest root mean square among the measured states.
  template <class Scaled>
  [[nodiscard]] Value norm(Scaled scaled) const {
    Value largest;
    for (int state = 0; state < options_.measured; ++state) {
      const Value x = scaled(state);
      // Adding up along the first axis first keeps the vectors whole.
      const int64_t rows = x.rank() > 1 ? x.size(0) : 1;
      const Value squares = reshape(x * x, {rows, x.elements() / rows});
      const Value total = cast(reshape(sum(sum(squares, {0}), {1}), {}), kTime);
      const int64_t parts = state < count_of(part_axes_) ? 2 : 1;
      const int64_t count = x.elements() / parts;
      const Value mean = total / static_cast<double>(count);
      largest = largest ? maximum(largest, mean) : mean;
    }
    return sqrt(largest);
  }

  /// Hairer, Nørsett and Wanner, Solving Ordinary Differential Equations I, section II.4.
  [[nodiscard]] Value first_width(const Values& slopes, Value is_wanted) const {
    const auto scale = [&](int i) { return atol_[i] + magnitude(states_, i) * rtol_[i]; };
    const Value size = norm([&](int i) { return states_[i] / scale(i); });
    const Value speed = norm([&](int i) { return slopes[i] / scale(i); });
    const Value guess = where((size < 1e-5) | (speed < 1e-5), 1e-6, 0.01 * size / speed);
    // A needless trial could still index out of range.
    const Value trial = where(is_wanted, guess, 0);
    Values moved;
    for (size_t i = 0; i < states_.size(); ++i) {
      moved.push_back(states_[i] +
                      cast(trial * settings_.direction, slopes[i].dtype()) * slopes[i]);
    }
    const Values later = field_(now_.time + trial, moved);
    const Value bend = norm([&](int i) { return (later[i] - slopes[i]) / scale(i); }) / trial;
    const Value rate = maximum(speed, bend);
    const Value width =
        where(rate <= 1e-15, maximum(trial * 1e-3, 1e-6), pow(0.01 / rate, 1.0 / tableau_.order));
    // If the estimate overflowed, step control will correct a guess.
    const Value chosen = minimum(100 * trial, width);
    return where(chosen > 0, chosen, 1e-6);
  }

  void start_fresh_lanes() {
    const Value fresh = is(Status::Fresh);
    const Value chooses = fresh & is_nan(now_.width);
    const Values slopes = field_(now_.time, states_);
    now_.width = where(chooses, first_width(slopes, chooses), now_.width);
    now_.evaluations = now_.evaluations + cast(fresh, kTime) + cast(chooses, kTime);
    slopes_ = choose(fresh, slopes, slopes_);
  }

  /// The error over the tolerance. NaN if the new states are not finite.
  [[nodiscard]] Value error_ratio(const Step& step) const {
    const Values& next = step.states;
    return norm([&](int i) {
      const Value poison = next[i] * 0;
      if (!tableau_.is_adaptive()) {
        return poison;
      }
      const Value size = maximum(magnitude(states_, i), magnitude(next, i));
      return step.errors[i] / (atol_[i] + rtol_[i] * size) + poison;
    });
  }

  [[nodiscard]] Value next_width(Value width, Value ratio) const {
    const Value ideal = settings_.safety / pow(ratio, 1.0 / tableau_.order);
    const Value least = where(ratio < 1, 1, settings_.shrinkage);
    const Value factor = minimum(settings_.growth, maximum(ideal, least));
    // A step that left the field's domain may succeed when it is shorter.
    const Value retreat = where(settings_.shrinkage > 0, minimum(settings_.shrinkage, 0.5), 0.2);
    return width * where(is_nan(ratio), retreat, factor);
  }

  [[nodiscard]] Step step_to(Value end, Value side) const {
    const double inwards = options_.perturb || tableau_.is_adaptive() ? 1 : 0;
    const Operand end_side = tableau_.is_adaptive() ? Operand(side) : Operand(-inwards);
    return take_step(field_, tableau_, {now_.time, end, inwards, end_side}, states_, slopes_,
                     options_.cubic);
  }

  [[nodiscard]] Value clamped(Value width) const {
    return minimum(maximum(width, settings_.min_step), settings_.max_step);
  }

  void attempt() {
    const Value running = is(Status::Running);
    const Value jumped = is(Status::Jumped);
    const Value proposed = clamped(now_.width);
    const Value jump = next_mark(Marks::Jumps);
    const Value target = minimum(now_.time + proposed, minimum(next_mark(Marks::Steps), jump));
    const Value end = where(running, target, now_.time);
    const Value width = minimum(proposed, end - now_.time);
    const Value side = where(jumped, 1, full_like(end, -1));
    const Step step = step_to(end, side);

    const Value ratio = error_ratio(step);
    const Value is_valid = ~is_nan(ratio);
    const Value is_forced = width <= settings_.min_step;
    const Value moves = running & (end > now_.time) & is_finite(end);
    const Value accepted = moves & is_valid & ((ratio <= 1) | is_forced);
    const Value lands = accepted & equal(end, jump);
    const Value arrives = accepted & (end >= settings_.end);
    const Value passes_output = accepted & (end >= next_mark(Marks::Outputs));

    Progress next = now_;
    next.time = where(accepted, end, now_.time);
    if (tableau_.is_adaptive()) {
      next.width = where(running, next_width(width, ratio), now_.width);
    }
    next.attempts = where(passes_output, 0, now_.attempts + cast(running, kTime));
    next.evaluations =
        now_.evaluations + cast(running, kTime) * tableau_.evaluations() + cast(lands, kTime);

    // Later lines take precedence.
    const auto set = [&](Value condition, Status status) {
      next.status = where(condition, code(status), next.status);
    };
    const Value stalls = ~(now_.time + clamped(next.width) > now_.time);
    set(jumped, Status::Running);
    set(lands, Status::Jumped);
    set(running & (next.attempts >= settings_.max_attempts), Status::TooManySteps);
    set(running & ~is_valid & (is_forced | stalls), Status::NotFinite);
    if (!tableau_.is_adaptive()) {
      set(running & ~is_valid, Status::NotFinite);
    }
    set(running & ~moves, Status::Underflow);
    set(running & ~is_finite(end), Status::NotFinite);
    set(arrives, Status::Finished);
    Values states = step.states;
    if (event_) {
      const Value margin = (*event_)(end, states)[0];
      set(accepted & (margin <= 0), Status::Finished);
      set(accepted & is_nan(margin), Status::NotFinite);
    }

    const std::vector<Polynomial>& polynomials = step.interpolants;
    if (options_.output == Output::States) {
      const Value fraction = (settings_.end - now_.time) / (end - now_.time);
      for (size_t i = 0; i < states.size(); ++i) {
        states[i] = where(arrives, evaluate(polynomials[i], fraction), states[i]);
      }
    }
    ports_.set_next(now_.values(), next.values());
    ports_.set_next(states_, choose(accepted, states, states_));
    if (tableau_.carries_slopes()) {
      ports_.set_next(slopes_, choose(accepted | jumped, step.slopes, slopes_));
    }
    ports_.write_numbers({now_.time, next.time, where(accepted | jumped, side, 0)}, Level::Step);
    if (options_.output == Output::Polynomials) {
      ports_.write_polynomials(polynomials);
    }
  }

  const Tableau& tableau_;
  const SearchOptions& options_;
  const std::vector<int>& part_axes_;
  Loop loop_;
  // From here on, members are in the order of the loop's inputs.
  SolverPorts ports_;
  Settings settings_;
  Value marks_;
  Progress now_;
  Values states_;
  Values slopes_;
  Values rtol_;
  Values atol_;
  BoundField field_;
  std::optional<BoundField> event_;
};

}  // namespace

Loop search_loop(const Field& field, const Field* event, const Tableau& tableau,
                 const SearchOptions& options) {
  return SearchBuilder(field, event, tableau, options).build();
}

Loop bisection_loop(const Field& event, int terms) {
  Loop loop;
  SolverPorts ports(loop, event);
  const Value numbers = loop.add_input(kTime, {3}, Level::Shared);
  const Value start = entry(numbers, 1);
  const Value end = entry(numbers, 2);
  const Values bounds = ports.carry({start, end});
  const Value middle = (bounds[0] + bounds[1]) / 2;
  Values states;
  for (const Port& port : event.state_ports()) {
    const Node& state = event.body.graph[port.node];
    const Value table = loop.add_input(state.dtype, {terms, state.elements()}, Level::Shared);
    Polynomial polynomial;
    for (int power = 0; power < terms; ++power) {
      polynomial.push_back(reshape(slice(table, 0, power, 1), state.shape));
    }
    states.push_back(evaluate(polynomial, (middle - start) / (end - start)));
  }
  const Value is_before = BoundField(event, loop, entry(numbers, 0))(middle, states)[0] > 0;
  ports.set_next(bounds, choose(is_before, {middle, bounds[1]}, {bounds[0], middle}));
  const Values last = ports.finals(bounds);
  ports.write({(last[0] + last[1]) / 2}, Level::Row);
  return loop;
}

}  // namespace loopfuse::ode
