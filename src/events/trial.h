#pragma once

#include "events/crew.h"
#include "events/network.h"
#include "events/tape.h"

namespace loopfuse::events {

/// What all the trials of a batch share.
struct Setup {
  const lf::NeuronKernel* kernel;
  Network network;
  int states;
  std::vector<double> parameters;  // a row per neuron, or one for all
  int64_t parameter_stride;
  std::vector<double> initial;  // likewise
  int64_t initial_stride;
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

struct SynapseGradient {
  double weight = 0;
  double delay = 0;
};

/// The gradients of a Setup, summed over some trials.
struct SetupGradients {
  explicit SetupGradients(const Setup& setup)
      : synapses(setup.network.synapses.size()),
        parameters(setup.parameters.size()),
        initial(setup.initial.size()),
        sample_times(setup.sample_times.size()) {}

  std::vector<SynapseGradient> synapses;
  std::vector<double> parameters;
  std::vector<double> initial;
  std::vector<double> sample_times;
};

/// The gradients of one trial's own arrays.
struct TrialGradients {
  const double* spikes;   // given; null if there is none
  const double* samples;  // likewise
  double* inputs;
  bool wants_parameters;
};

/// Walks the trial's tape backwards, adding to `sums`.
void undo_trial(const Setup& setup, const Trial& trial, const TrialGradients& own,
                SetupGradients& sums, Crew& crew);

}  // namespace loopfuse::events
