#include <algorithm>

#include "events/trial.h"
#include "ir/text.h"

namespace loopfuse::events {
namespace {

class Rewind {
 public:
  Rewind(const Setup& setup, const Trial& trial, const TrialGradients& own, SetupGradients& sums)
      : setup_(setup),
        trial_(trial),
        own_(own),
        sums_(sums),
        adjoints_(setup.network.neurons * setup.kernel->adjoint_bytes),
        population_{.limits = setup.limits,
                    .parameters = setup.parameters.of_trial(trial.row),
                    .parameter_stride = setup.parameters.neuron_stride,
                    .parameter_gradients = own.parameters,
                    .wants_parameters = own.wants_parameters,
                    .cells = adjoints_.data()},
        times_(trial.inputs.size() + trial.spikes.size()),
        state_(setup.states) {
    if (own.spikes != nullptr) {
      std::copy_n(own.spikes, trial.spikes.size(), times_.data() + trial.inputs.size());
    }
  }

  /// A spike's arrivals follow it on the tape, so its gradient is whole when the walk reaches it.
  void run(Crew& crew) {
    int64_t count = 0;
    trial_.tape.walk_back([&](const lf::Event& event) {
      if (count++ % Crew::kEventsPerCheck == 0) {
        crew.check();
      }
      if (event.kind == lf::EventKind::Arrival) {
        undo_arrival(event);
      } else if (event.kind == lf::EventKind::Action) {
        undo(event, nullptr, {.time = event.spike >= 0 ? times_[event.spike] : 0});
      } else if (event.kind == lf::EventKind::Start) {
        undo_start(event);
      } else {
        undo_sample(event);
      }
    });
    for (size_t i = 0; i < trial_.inputs.size(); ++i) {
      own_.inputs[trial_.inputs[i].position] = times_[i];
    }
  }

 private:
  /// Returns the gradient of the event's time.
  double undo(const lf::Event& event, const double* weights, lf::EventGradient gradient) {
    if (!setup_.kernel->undo(population_, event, weights, gradient)) {
      throw std::runtime_error(text(
          "the gradient of neuron {} is not finite after time {} in row {} of the batch. Check "
          "that its dynamics are differentiable there.",
          event.neuron, event.time, trial_.row));
    }
    return gradient.time;
  }

  void undo_arrival(const lf::Event& event) {
    // A spike's synapses are met from last to first, between those of many other spikes.
    const int ahead = std::max(event.index - 3, 0);
    __builtin_prefetch(setup_.network.synapse(ahead));
    __builtin_prefetch(sums_.of_synapse(ahead));
    double* const sums = sums_.of_synapse(event.index);
    const double* const weights = setup_.network.synapse(event.index)->weights();
    const double time_gradient = undo(event, weights, {.weights = sums + 1});
    sums[0] += time_gradient;
    times_[event.spike] += time_gradient;
  }

  void undo_start(const lf::Event& event) {
    undo(event, nullptr, {.state = state_.data()});
    for (int i = 0; i < setup_.states; ++i) {
      own_.initial[event.neuron * setup_.initial.neuron_stride + i] += state_[i];
    }
  }

  void undo_sample(const lf::Event& event) {
    const int64_t place = int64_t{event.index} * setup_.network.neurons + event.neuron;
    for (int i = 0; i < setup_.states; ++i) {
      state_[i] = own_.samples != nullptr ? own_.samples[place * setup_.states + i] : 0;
    }
    sums_.sample_times[event.index] += undo(event, nullptr, {.state = state_.data()});
  }

  const Setup& setup_;
  const Trial& trial_;
  const TrialGradients& own_;
  SetupGradients& sums_;
  std::vector<std::byte> adjoints_;
  lf::Population population_;
  std::vector<double> times_;  // the gradient of each input's time, then of each spike's
  std::vector<double> state_;
};

}  // namespace

void undo_trial(const Setup& setup, const Trial& trial, const TrialGradients& own,
                SetupGradients& sums, Crew& crew) {
  Rewind(setup, trial, own, sums).run(crew);
}

}  // namespace loopfuse::events
