#pragma once

namespace loopfuse {

class Backend;

const Backend& cpu_backend();

}  // namespace loopfuse
