#include "events/simulation.h"

#include <algorithm>
#include <optional>

#include "events/queue.h"
#include "ir/error.h"
#include "ir/text.h"

namespace loopfuse::events {
namespace {

std::vector<InputSpike> sorted_inputs(const Stimulus& stimulus, int64_t row, int sources) {
  std::vector<InputSpike> inputs;
  for (int position = 0; position < stimulus.width; ++position) {
    const double time = stimulus.times[row * stimulus.width + position];
    const int64_t source = stimulus.sources[row * stimulus.width + position];
    if (time == kInfinity) {
      continue;
    }
    if (!(time >= 0)) {
      throw std::invalid_argument(text(
          "input times must not be negative or NaN, but times[{}, {}] is {}", row, position, time));
    }
    if (source < 0 || source >= sources) {
      throw std::invalid_argument(
          text("unknown source: sources[{}, {}] is {}, but weight has {} inputs", row, position,
               source, sources));
    }
    // The queue orders times by their bits, which rules out minus zero.
    inputs.push_back({time == 0 ? 0 : time, static_cast<int>(source), position});
  }
  std::ranges::stable_sort(
      inputs, {}, [](const InputSpike& input) { return std::pair(input.time, input.source); });
  return inputs;
}

void add_to(double* total, const std::vector<double>& part) {
  for (size_t i = 0; total != nullptr && i < part.size(); ++i) {
    total[i] += part[i];
  }
}

/// Where a trial adds its gradient of a table: to its own part of the `result`, if it has one and
/// that is wanted, and otherwise to the worker's `sum`.
double* gradient_of(const Table& table, int64_t row, double* result, std::vector<double>& sum) {
  const bool is_own = table.trial_stride != 0 && result != nullptr;
  return is_own ? result + row * table.trial_stride : sum.data();
}

}  // namespace

Simulation::Simulation(Setup setup, const Stimulus& stimulus, double* samples,
                       const Threads& threads)
    : setup_(std::move(setup)), width_(stimulus.width) {
  for (int64_t row = 0; row < stimulus.rows; ++row) {
    trials_.push_back({.row = row, .inputs = sorted_inputs(stimulus, row, setup_.network.inputs)});
  }
  std::atomic<int64_t> next = 0;
  Crew crew(threads);
  crew.run(std::min(threads.count, stimulus.rows), [&](int64_t /*worker*/) {
    for (int64_t row = next++; row < stimulus.rows; row = next++) {
      // On this thread's stack, so that neighbouring trials share no cache line as they run.
      Trial trial = std::move(trials_[row]);
      run_trial(setup_, trial, samples + row * samples_per_trial(), crew);
      trials_[row] = std::move(trial);
    }
  });
}

int64_t Simulation::samples_per_trial() const {
  return std::ssize(setup_.sample_times) * setup_.network.neurons * setup_.states;
}

int64_t Simulation::most_spikes() const {
  int64_t most = 0;
  for (const Trial& trial : trials_) {
    most = std::max<int64_t>(most, std::ssize(trial.spikes));
  }
  return most;
}

int64_t Simulation::arrivals() const {
  int64_t total = 0;
  for (const Trial& trial : trials_) {
    total += trial.arrivals;
  }
  return total;
}

int64_t Simulation::tape_bytes() const {
  int64_t total = 0;
  for (const Trial& trial : trials_) {
    total += trial.tape.bytes();
  }
  return total;
}

void Simulation::copy_spikes(double* times, int64_t* neurons) const {
  const int64_t width = most_spikes();
  for (const Trial& trial : trials_) {
    for (int64_t i = 0; i < width; ++i) {
      const Spike spike = i < std::ssize(trial.spikes) ? trial.spikes[i] : Spike{kInfinity, -1};
      times[trial.row * width + i] = spike.time;
      neurons[trial.row * width + i] = spike.neuron;
    }
  }
}

void Simulation::backward(const Gradients& gradients, const Threads& threads) const {
  expect(setup_.keeps_tape, "a simulation kept no tape for its backward");
  const int64_t rows = std::ssize(trials_);
  const int64_t workers = std::min(threads.count, rows);
  const int64_t spikes = most_spikes();
  const auto row_of = [](const double* array, int64_t offset) {
    return array != nullptr ? array + offset : nullptr;
  };
  std::vector<std::optional<SetupGradients>> parts(workers);
  Crew crew(threads);
  crew.run(workers, [&](int64_t worker) {
    SetupGradients& sums = parts[worker].emplace(setup_);
    // Rows are dealt out in a fixed way, so that the sums are the same on every run.
    for (int64_t row = worker; row < rows; row += workers) {
      const TrialGradients own{
          .spikes = row_of(gradients.spikes, row * spikes),
          .samples = row_of(gradients.samples, row * samples_per_trial()),
          .inputs = gradients.input_times + row * width_,
          .parameters = gradient_of(setup_.parameters, row, gradients.parameters, sums.parameters),
          .initial = gradient_of(setup_.initial, row, gradients.initial, sums.initial),
          .wants_parameters = gradients.parameters != nullptr};
      undo_trial(setup_, trials_[row], own, sums, crew);
    }
  });
  const Network& network = setup_.network;
  for (auto& part : parts) {
    for (int i = 0; i < network.synapses(); ++i) {
      const int64_t entry = network.synapse(i)->entry;
      const double* const sums = part->of_synapse(i);
      if (gradients.delays != nullptr) {
        gradients.delays[entry] += sums[0];
      }
      for (int number = 0; number < network.numbers; ++number) {
        gradients.weights[entry * network.numbers + number] += sums[1 + number];
      }
    }
    add_to(gradients.parameters, part->parameters);
    add_to(gradients.initial, part->initial);
    add_to(gradients.sample_times, part->sample_times);
  }
}

}  // namespace loopfuse::events
