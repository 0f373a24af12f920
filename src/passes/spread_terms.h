#pragma once

#include "ir/loop.h"

namespace loopfuse {

/// Makes each product, sum or scatter that is added into a Total a term of its own. It then needs
/// no array, and `split_rows` can let it run over rows. Run on a loop that is a derivative.
Loop spread_terms(const Loop& loop);

}  // namespace loopfuse
