#pragma once

#include "events/crew.h"
#include "events/network.h"
#include "events/tape.h"

namespace loopfuse::events {

/// Some numbers for each neuron in each trial. A stride is zero along an axis that they share.
struct Table {
  std::vector<double> values;
  int64_t trial_stride;
  int64_t neuron_stride;

  [[nodiscard]] const double* of_trial(int64_t row) const {
    return values.data() + row * trial_stride;
  }
  [[nodiscard]] int64_t size_of_trial() const {
    return trial_stride != 0 ? trial_stride : std::ssize(values);
  }
};

/// What all the trials of a batch share.
struct Setup {
  const lf::NeuronKernel* kernel;
  Network network;
  int states;
  Table parameters;
  Table initial;
  std::vector<double> sample_times;
  lf::Limits limits;
  int64_t max_spikes;
  bool keeps_tape;
};

struct InputSpike {
  double time;
  int source;
  int position;  // in the caller's row
};

struct Spike {
  double time;
  int neuron;
};

/// One row of a batch.
struct Trial {
  int64_t row = 0;
  std::vector<InputSpike> inputs = {};  // in time order
  std::vector<Spike> spikes = {};
  Tape tape = {};
  int64_t arrivals = 0;
};

/// Fills in the trial's spikes and tape, and its `samples`, of shape (times, neurons, states).
/// Throws std::runtime_error at the spike budget, or if a neuron's state is no longer finite.
void run_trial(const Setup& setup, Trial& trial, double* samples, Crew& crew);

/// The gradients of a Setup, summed over some trials.
struct SetupGradients {
  explicit SetupGradients(const Setup& setup)
      : per_synapse(1 + setup.network.numbers),
        synapses(setup.network.synapses() * per_synapse),
        parameters(setup.parameters.size_of_trial()),
        initial(setup.initial.size_of_trial()),
        sample_times(setup.sample_times.size()) {}

  /// That of its delay, and then those of its weights.
  double* of_synapse(int index) { return synapses.data() + index * per_synapse; }

  int64_t per_synapse;
  std::vector<double> synapses;
  std::vector<double> parameters;
  std::vector<double> initial;
  std::vector<double> sample_times;
};

/// The gradients of the arrays that one trial reads or writes.
struct TrialGradients {
  const double* spikes;   // given; null if there is none
  const double* samples;  // likewise
  double* inputs;
  double* parameters;  // added to
  double* initial;     // likewise
  bool wants_parameters;
};

/// Walks the trial's tape backwards, adding to `sums`.
void undo_trial(const Setup& setup, const Trial& trial, const TrialGradients& own,
                SetupGradients& sums, Crew& crew);

}  // namespace loopfuse::events
