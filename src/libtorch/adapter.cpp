// The whole adapter, as the one file that a user's build compiles: nearly all of the time goes
// into libtorch's headers, and this reads them once.

// Without it, RecordFunction checks a field that a release build of libtorch never sets.
#ifndef NDEBUG
#define NDEBUG
#endif

#include "libtorch/fused_loop.cpp"
#include "libtorch/plain_loop.cpp"
#include "libtorch/purity.cpp"
#include "libtorch/recorder.cpp"
#include "libtorch/scan.cpp"
#include "libtorch/trace.cpp"
