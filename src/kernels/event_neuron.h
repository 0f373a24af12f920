#pragma once

#include "kernels/event_math.h"

namespace lf {

/// What happens to one neuron at an event, forward and backward. `Model` holds the functions
/// generated from the user's methods; `Flow` moves the state between events.
template <class Model, class Flow>
class Neuron {
  static constexpr int N = Model::kStates;
  static constexpr int C = Model::kConditions;
  static constexpr int kRecorded = Flow::kRecorded;

  using System = typename Flow::System;

  struct Cell : Flow::Track {
    unsigned below;  // the conditions that were negative when last seen, and so can rise
    bool is_forced;  // an event has lifted one of them over zero
  };

  struct Adjoint {
    double clock;  // of the event last undone, or zero if no gradient has reached the neuron
    double x[N];
    double drift;  // see `drift_of`
    /// What the previous event's time gets from all that follows it: the gradient of any action
    /// that it forces, less the drift. Both can be huge at a threshold, so they are never apart.
    double time;
  };

  /// One neuron's part of a population.
  struct View {
    Cell& cell;
    System& system;
    const double* p;
    const Limits& limits;

    [[gnu::always_inline]] View(const Population& all, int neuron)
        : cell(static_cast<Cell*>(all.cells)[neuron]),
          system(static_cast<System*>(all.systems)[shares_system(all) ? 0 : neuron]),
          p(all.parameters + neuron * all.parameter_stride),
          limits(all.limits) {}

    [[gnu::always_inline]] void advance(double time) const {
      if (time > cell.clock) {
        Flow::advance(cell, system, time);
      }
    }
  };

  LF_INLINE bool shares_system(const Population& all) {
    return !Model::kSystemReadsState && all.parameter_stride == 0;
  }

  LF_INLINE void choose_branches(double* x, const double* p) {
    Model::branches({x, p}, x + N - Model::kBranches);
  }

  LF_INLINE void apply_arrival(Point before, double* after) {
    Model::arrival(before, after);
    choose_branches(after, before.p);
  }

  LF_INLINE void apply_action(int condition, Point before, double* after) {
    Model::action(condition, before, after);
    choose_branches(after, before.p);
  }

  LF_INLINE bool changes_system(const double* before, const double* after) {
    bool changes = false;
    LF_UNROLL
    for (int i = 0; i < N; ++i) {
      changes |= Model::kSystemReads[i] && before[i] != after[i];
    }
    return changes;
  }

  /// Decides when to wake a neuron whose state has changed. `before` is the state before an
  /// arrival, or null after an action.
  LF_INLINE double settle(const View& view, const double* before) {
    Cell& cell = view.cell;
    double values[C];
    const unsigned below = negative_conditions<Model>({cell.x, view.p}, values);
    if (!all_finite<N>(cell.x) || __builtin_isnan(total_magnitude<C>(values))) {
      return kFailed;
    }
    double wake = cell.clock;
    if (const unsigned risen = cell.below & ~below; risen != 0) [[unlikely]] {
      // It acts once everything else that arrives at this instant has arrived.
      cell.is_forced |=
          before == nullptr || (risen & negative_conditions<Model>({before, view.p}, values)) != 0;
      cell.below |= below;
    } else {
      cell.is_forced = false;
      cell.below = below;
      wake = Flow::plan(cell, view.system, view.p, values, view.limits);
    }
    if (wake == cell.wake && wake > cell.clock) {
      return kSameWake;
    }
    return cell.wake = wake;
  }

  static double start(const Population& all, Event& event, const double* initial) {
    const View view(all, event.neuron);
    view.cell = {};
    copy<N>(view.cell.x, initial);
    choose_branches(view.cell.x, view.p);
    Flow::begin(view.cell, all.limits);
    copy<kRecorded>(event.state(), view.cell.x);
    if (event.neuron == 0 || !shares_system(all)) {
      Flow::prepare(view.system, {view.cell.x, view.p});
    }
    return settle(view, nullptr);
  }

  static double arrive(const Population& all, Event& event, const double* weights) {
    const View view(all, event.neuron);
    view.advance(event.time);
    double before[kRecorded];
    copy<kRecorded>(before, view.cell.x);
    copy<kRecorded>(event.state(), before);
    event.is_forced = view.cell.is_forced;
    apply_arrival({before, view.p, weights}, view.cell.x);
    if (Model::kSystemReadsState && changes_system(before, view.cell.x)) {
      Flow::prepare(view.system, {view.cell.x, view.p});
    }
    return settle(view, event.state());
  }

  static double sample(const Population& all, Event& event) {
    const View view(all, event.neuron);
    view.advance(event.time);
    copy<kRecorded>(event.state(), view.cell.x);
    return settle(view, event.state());
  }

  static double wake(const Population& all, int neuron, double time, Risen& risen) {
    const View view(all, neuron);
    Cell& cell = view.cell;
    view.advance(time);
    double values[C];
    const unsigned below = negative_conditions<Model>({cell.x, view.p}, values);
    risen = {cell.below & ~below, cell.is_forced};
    cell.below = below;
    cell.is_forced = false;
    if (!all_finite<N>(cell.x)) {
      risen.conditions = 0;
    }
    for (int c = 0; c < C - Model::kBorders && !risen.is_forced; ++c) {
      // Touching zero is not rising through it, and would have an infinite gradient.
      if ((risen.conditions >> c & 1) != 0 && slope_of<Model>(c, {cell.x, view.p}) <= 0) {
        risen.conditions &= ~(1U << c);
      }
    }
    return risen.conditions != 0 ? kSameWake : settle(view, cell.x);
  }

  static double act(const Population& all, Event& event, bool is_last) {
    const View view(all, event.neuron);
    copy<kRecorded>(event.state(), view.cell.x);
    apply_action(event.index, {event.state(), view.p}, view.cell.x);
    if (!is_last) {
      return kSameWake;
    }
    if constexpr (Model::kSystemReadsState) {
      Flow::prepare(view.system, {view.cell.x, view.p});
    }
    return settle(view, nullptr);
  }

  /// The implicit function theorem: a crossing's time moves by -dg / g'. False if a state has
  /// settled on the border of a branch, rather than crossed it.
  static bool undo_crossing(int condition, Point at, double time_gradient, Sink sink) {
    const double slope = slope_of<Model>(condition, at);
    if (slope <= 0) {
      return false;
    }
    double chosen[C] = {};
    chosen[condition] = -time_gradient / slope;
    Model::conditions_vjp(at, chosen, sink);
    return true;
  }

  template <EventKind Kind>
  LF_INLINE bool undo_as(const Population& all, const Event& event, const double* weights,
                         EventGradient& gradient) {
    Adjoint& adjoint = static_cast<Adjoint*>(all.cells)[event.neuron];
    const Index offset = event.neuron * all.parameter_stride;
    const Point before{event.state(), all.parameters + offset, weights};
    double* const parameters = all.parameter_gradients + offset;

    double after[kRecorded];
    copy<kRecorded>(after, before.x);
    if constexpr (Kind == EventKind::Arrival) {
      apply_arrival(before, after);
    } else if constexpr (Kind == EventKind::Action) {
      apply_action(event.index, before, after);
    }
    double late[N];
    copy<N>(late, adjoint.x);
    if (adjoint.clock > event.time) {
      if (!Flow::pull_back({after, before.p}, event.time, adjoint.clock, all, {late, parameters},
                           adjoint.drift)) {
        return false;
      }
      adjoint.time = -adjoint.drift;
    }

    double early[N] = {};
    if constexpr (Kind == EventKind::Arrival) {
      Model::arrival_vjp(before, late, {early, parameters, gradient.weights});
    } else if constexpr (Kind == EventKind::Action) {
      Model::action_vjp(event.index, before, late, {early, parameters});
    } else if constexpr (Kind == EventKind::Sample) {
      for (int i = 0; i < N; ++i) {
        early[i] = late[i] + gradient.state[i];
      }
    } else {
      copy<N>(gradient.state, late);
      return true;
    }
    // A later event means more of the flow before it, and less of the flow after.
    double drift = drift_of<Model>(before, early);
    if (Kind == EventKind::Arrival && event.is_forced) {
      gradient.time = drift - adjoint.drift;
      adjoint.time -= gradient.time;
    } else {
      const double from_later = gradient.time + adjoint.time;
      gradient.time = from_later + drift;
      const bool is_crossing = Kind == EventKind::Action && !event.is_forced && gradient.time != 0;
      if (is_crossing && undo_crossing(event.index, before, gradient.time, {early, parameters})) {
        drift = -from_later;
      }
      adjoint.time = event.is_forced ? from_later : -drift;
    }
    copy<N>(adjoint.x, early);
    adjoint.drift = drift;
    adjoint.clock = total_magnitude<N>(early) != 0 || drift != 0 ? event.time : 0;
    return true;
  }

  static bool undo(const Population& all, const Event& event, const double* weights,
                   EventGradient& gradient) {
    switch (event.kind) {
      case EventKind::Arrival:
        return undo_as<EventKind::Arrival>(all, event, weights, gradient);
      case EventKind::Action:
        return undo_as<EventKind::Action>(all, event, weights, gradient);
      case EventKind::Sample:
        return undo_as<EventKind::Sample>(all, event, weights, gradient);
      default:
        return undo_as<EventKind::Start>(all, event, weights, gradient);
    }
  }

 public:
  static constexpr NeuronKernel kKernel = {
      .event_bytes = sizeof(Event) + kRecorded * sizeof(double),
      .cell_bytes = sizeof(Cell),
      .adjoint_bytes = sizeof(Adjoint),
      .system_bytes = sizeof(System),
      .start = start,
      .arrive = arrive,
      .sample = sample,
      .wake = wake,
      .act = act,
      .undo = undo};
};

}  // namespace lf
