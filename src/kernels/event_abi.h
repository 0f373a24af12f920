#pragma once

#include "kernels/abi.h"

// What the event engine and a compiled neuron agree on. The engine decides which neuron acts next;
// the neuron's kernel owns its state.
namespace lf {

enum class EventKind : unsigned char { Start, Arrival, Action, Sample };

/// An entry of the tape. The neuron's state just before the event follows it in memory.
struct Event {
  double time;
  int neuron;
  int index;  // of the synapse, the condition or the sample
  int spike;  // the one that arrives or is sent, among a trial's inputs and then its spikes
  EventKind kind;
  /// An earlier event of this instant caused this action, or one that was due before this arrival.
  /// That event sets the action's time.
  bool is_forced;

  double* state() { return reinterpret_cast<double*>(this + 1); }
  [[nodiscard]] const double* state() const { return reinterpret_cast<const double*>(this + 1); }
};

struct Limits {
  double t_end;
  double rtol;
  double atol;
};

/// The neurons of one trial.
struct Population {
  Limits limits;
  const double* parameters;
  Index parameter_stride;       // zero if all neurons share one set
  double* parameter_gradients;  // laid out like the parameters
  bool wants_parameters;
  void* cells;    // one per neuron; in backward, zeroed adjoints
  void* systems;  // room for one per neuron
};

/// The conditions that have just risen through zero. Bit 0 is the threshold.
struct Risen {
  unsigned conditions;
  bool is_forced;
};

struct EventGradient {
  double time;      // in: from the spike that the event sent; out: in all
  double* weights;  // added to, by an arrival
  double* state;    // in, of a sample; out, of the start
};

/// In the place of a time to wake: the last one still stands.
constexpr double kSameWake = -1;

/// The forward functions fill in the event's state, and return when to wake the neuron next. That
/// is NaN if its state is no longer finite, or if no solver step is small enough.
struct NeuronKernel {
  Index event_bytes;
  Index cell_bytes;
  Index adjoint_bytes;
  Index system_bytes;
  double (*start)(const Population&, Event&, const double* initial);
  double (*arrive)(const Population&, Event&, const double* weights);
  double (*sample)(const Population&, Event&);
  /// The caller must then `act` on each condition that has risen.
  double (*wake)(const Population&, int neuron, double time, Risen&);
  double (*act)(const Population&, Event&, bool is_last);
  /// Takes the neuron's adjoint back to just before the event. False if the solver fails.
  bool (*undo)(const Population&, const Event&, const double* weights, EventGradient&);
};

constexpr const char* kNeuronSymbol = "loopfuse_neuron";

}  // namespace lf
