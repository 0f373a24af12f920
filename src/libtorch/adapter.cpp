// The whole adapter, as the one file that a user's build compiles: nearly all of the time goes
// into libtorch's headers, and this reads them once.

// Without it, RecordFunction checks a field that a release build of libtorch never sets.
#ifndef NDEBUG
#define NDEBUG
#endif

// libtorch's headers then declare only the ops that they use.
#ifndef AT_PER_OPERATOR_HEADERS
#define AT_PER_OPERATOR_HEADERS
#endif

#include "libtorch/compiled_trace.cpp"
#include "libtorch/first_run.cpp"
#include "libtorch/fused_loop.cpp"
#include "libtorch/host_runner.cpp"
#include "libtorch/plain_loop.cpp"
#include "libtorch/purity.cpp"
#include "libtorch/rebuilds.cpp"
#include "libtorch/recorder.cpp"
#include "libtorch/scan.cpp"
#include "libtorch/staged_backward.cpp"
#include "libtorch/trace.cpp"
