#pragma once

#include <string_view>

namespace loopfuse {

/// The text of a header in src/kernels, without its includes. The build embeds them.
std::string_view kernel_header(std::string_view name);

}  // namespace loopfuse
