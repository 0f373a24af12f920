#pragma once

#include "events/trial.h"

namespace loopfuse::events {

/// Input spikes, as two arrays of shape (rows, width). An infinite time is padding.
struct Stimulus {
  int64_t rows;
  int64_t width;
  const double* times;
  const int64_t* sources;
};

/// The arrays of a backward pass. Those that it fills start as zeros.
struct Gradients {
  const double* spikes;   // given, or null: (rows, most spikes)
  const double* samples;  // given, or null: (rows, times, neurons, states)
  double* input_times;
  double* weights;
  double* delays;      // null if not wanted
  double* parameters;  // likewise
  double* initial;
  double* sample_times;
};

/// A batch of trials that has run, and can be differentiated any number of times.
class Simulation {
 public:
  /// Fills in `samples`. Throws std::invalid_argument for a bad input time or source.
  Simulation(Setup setup, const Stimulus& stimulus, double* samples, const Threads& threads);
  Simulation(const Simulation&) = delete;
  Simulation& operator=(const Simulation&) = delete;

  [[nodiscard]] int64_t most_spikes() const;
  [[nodiscard]] int64_t arrivals() const;
  [[nodiscard]] int64_t tape_bytes() const;

  /// Fills two arrays of shape (rows, most spikes), padding them with infinity and -1.
  void copy_spikes(double* times, int64_t* neurons) const;

  void backward(const Gradients& gradients, const Threads& threads) const;

 private:
  [[nodiscard]] int64_t samples_per_trial() const;

  Setup setup_;
  int64_t width_;
  std::vector<Trial> trials_;
};

}  // namespace loopfuse::events
