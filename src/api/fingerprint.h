#pragma once

#include "lower/recording.h"

namespace loopfuse {

/// Equal for two recordings, or two calls, exactly when they compute the same.
std::string fingerprint(const Recording& recording);
std::string fingerprint(const Argument& argument);
std::string fingerprint(const Call& call);

}  // namespace loopfuse
