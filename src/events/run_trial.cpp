#include <algorithm>
#include <cmath>
#include <numeric>

#include "events/queue.h"
#include "events/trial.h"
#include "ir/text.h"
#include "ir/type.h"

namespace loopfuse::events {
namespace {

class Engine {
 public:
  Engine(const Setup& setup, Trial& trial, double* samples, Crew& crew)
      : setup_(setup),
        kernel_(*setup.kernel),
        network_(setup.network),
        trial_(trial),
        samples_(samples),
        crew_(crew),
        cells_(new std::byte[network_.neurons * kernel_.cell_bytes]),
        systems_(new std::byte[network_.neurons * kernel_.system_bytes]),
        population_{.limits = setup.limits,
                    .parameters = setup.parameters.of_trial(trial.row),
                    .parameter_stride = setup.parameters.neuron_stride,
                    .cells = cells_.get(),
                    .systems = systems_.get()},
        actions_(network_.neurons),
        sample_order_(setup.sample_times.size()) {
    trial.tape = Tape(kernel_.event_bytes, setup.keeps_tape);
    wakes_.reset(network_.neurons);
    flights_.clear();
    std::iota(sample_order_.begin(), sample_order_.end(), 0);
    std::ranges::stable_sort(sample_order_, {}, [&](int i) { return setup.sample_times[i]; });
  }

  /// Within one instant, neurons that are due act first, then all that arrives is delivered, and
  /// that repeats until nothing is left. Samples see the outcome.
  void run() {
    start();
    int input = 0;
    int sample = 0;
    while (true) {
      const double input_time = input < inputs() ? trial_.inputs[input].time : kInfinity;
      const double sample_time =
          sample < count_of(sample_order_) ? setup_.sample_times[sample_order_[sample]] : kInfinity;
      const double now = std::min(std::min(wakes_.first_time(), flights_.first_time()),
                                  std::min(input_time, sample_time));
      if (now > setup_.limits.t_end) {
        return;
      }
      if (wakes_.first_time() == now) {
        wake(wakes_.first_slot(), now);
      } else if (input_time == now) {
        send(trial_.inputs[input].source, now, input);
        ++input;
      } else if (flights_.first_time() == now) {
        deliver(now);
      } else {
        take_sample(sample_order_[sample++], now);
      }
    }
  }

 private:
  static constexpr int64_t kSwitchesPerSpike = 8;
  static constexpr int64_t kFewestSwitches = 100'000;  // that the budget allows

  [[nodiscard]] int inputs() const { return count_of(trial_.inputs); }

  void start() {
    const double* const of_trial = setup_.initial.of_trial(trial_.row);
    for (int neuron = 0; neuron < network_.neurons; ++neuron) {
      lf::Event& event = trial_.tape.append({.neuron = neuron, .kind = lf::EventKind::Start});
      const double* initial = of_trial + neuron * setup_.initial.neuron_stride;
      schedule(neuron, 0, kernel_.start(population_, event, initial));
    }
    crew_.check();
  }

  void schedule(int neuron, double now, double wake) {
    if (wake != lf::kSameWake) {
      if (std::isnan(wake)) {
        report_failure(neuron, now);
      }
      wakes_.set(neuron, wake);
    }
    if (--until_check_ == 0) {
      until_check_ = Crew::kEventsPerCheck;
      crew_.check();
    }
  }

  void send(int source, double now, int spike) {
    const int first = network_.starts[source];
    const int end = network_.starts[source + 1];
    if (first < end) {
      const Synapse& synapse = *network_.synapse(first);
      flights_.add({now, now + synapse.delay, first, end, spike, synapse.target});
    }
  }

  void deliver(double now) {
    do {
      Flight& flight = flights_.first();
      const int first = flight.next;
      int last = first + 1;
      while (last < flight.end && flight.sent + network_.synapse(last)->delay == now) {
        ++last;
      }
      flight.next = last;
      flight.arrival = last < flight.end ? flight.sent + network_.synapse(last)->delay : kInfinity;
      flight.target = network_.synapse(std::min(last, flight.end - 1))->target;
      // The queue goes first, so that the processor works on it and on the neuron at once.
      flights_.reorder();
      __builtin_prefetch(network_.synapse(std::min(last + 3, flight.end)));
      const Flight& upcoming = flights_.first();
      __builtin_prefetch(network_.synapse(upcoming.next));
      __builtin_prefetch(cells_.get() + upcoming.target * kernel_.cell_bytes);
      for (int index = first; index < last; ++index) {
        const Synapse& synapse = *network_.synapse(index);
        lf::Event& event = trial_.tape.append({.time = now,
                                               .neuron = synapse.target,
                                               .index = index,
                                               .spike = flight.spike,
                                               .kind = lf::EventKind::Arrival});
        schedule(synapse.target, now, kernel_.arrive(population_, event, synapse.weights()));
      }
      trial_.arrivals += last - first;
    } while (flights_.first_time() == now);
  }

  void wake(int neuron, double now) {
    lf::Risen risen{};
    schedule(neuron, now, kernel_.wake(population_, neuron, now, risen));
    while (risen.conditions != 0) {
      const int condition = std::countr_zero(risen.conditions);
      risen.conditions &= risen.conditions - 1;
      const int spike = condition == 0 ? inputs() + count_of(trial_.spikes) : -1;
      lf::Event& event = trial_.tape.append({.time = now,
                                             .neuron = neuron,
                                             .index = condition,
                                             .spike = spike,
                                             .kind = lf::EventKind::Action,
                                             .is_forced = risen.is_forced});
      risen.is_forced = true;  // the first action sets the time of the others
      schedule(neuron, now, kernel_.act(population_, event, risen.conditions == 0));
      ++actions_[neuron];
      if (condition == 0) {
        trial_.spikes.push_back({now, neuron});
        send(network_.inputs + neuron, now, spike);
      }
      if (std::ssize(trial_.spikes) > setup_.max_spikes) {
        report_runaway(text("passed max_spikes={}", setup_.max_spikes), now);
      }
      // Switches may chatter without a spike, so they have a budget too.
      if (condition != 0 &&
          ++switches_ > std::max(kFewestSwitches, kSwitchesPerSpike * setup_.max_spikes)) {
        report_runaway(text("switched or changed branch {} times", switches_), now);
      }
    }
  }

  void take_sample(int index, double now) {
    for (int neuron = 0; neuron < network_.neurons; ++neuron) {
      lf::Event& event = trial_.tape.append(
          {.time = now, .neuron = neuron, .index = index, .kind = lf::EventKind::Sample});
      schedule(neuron, now, kernel_.sample(population_, event));
      const int64_t place = (int64_t{index} * network_.neurons + neuron) * setup_.states;
      std::copy_n(event.state(), setup_.states, samples_ + place);
    }
  }

  [[noreturn]] void report_runaway(const std::string& symptom, double now) const {
    const auto busiest = std::ranges::max_element(actions_);
    throw std::runtime_error(text(
        "runaway firing: row {} of the batch {} at time {}. The busiest is "
        "neuron {}, which fired or switched {} times. Weaken its input, add a refractory period "
        "or a delay, or raise max_spikes.",
        trial_.row, symptom, now, busiest - actions_.begin(), *busiest));
  }

  [[noreturn]] void report_failure(int neuron, double now) const {
    throw std::runtime_error(text(
        "neuron {} cannot be advanced past time {} in row {} of the batch: a state, rate or "
        "condition is not finite, or changes too abruptly for the solver. Check its parameters, "
        "and that it is reset before it diverges.",
        neuron, now, trial_.row));
  }

  const Setup& setup_;
  const lf::NeuronKernel kernel_;
  const Network& network_;
  Trial& trial_;
  double* samples_;
  Crew& crew_;
  std::unique_ptr<std::byte[]> cells_;
  std::unique_ptr<std::byte[]> systems_;
  lf::Population population_;
  Tournament wakes_;
  Flights flights_;
  std::vector<int64_t> actions_;  // per neuron
  int64_t switches_ = 0;
  std::vector<int> sample_order_;
  int until_check_ = Crew::kEventsPerCheck;
};

}  // namespace

void run_trial(const Setup& setup, Trial& trial, double* samples, Crew& crew) {
  Engine(setup, trial, samples, crew).run();
}

}  // namespace loopfuse::events
