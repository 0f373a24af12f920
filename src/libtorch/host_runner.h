#pragma once

#include "libtorch/trace.h"

namespace loopfuse::detail {

/// Runs a call that the kernel leaves to libtorch. A backward makes the call again, under autograd.
/// The trace must outlive the result.
std::unique_ptr<HostRunner> open_host_call(const Trace& trace, at::Device device,
                                           const HostRequest& request);

}  // namespace loopfuse::detail
