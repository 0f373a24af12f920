#pragma once

#include <map>

#include "emit/writer.h"
#include "schedule/nest_walk.h"

namespace loopfuse {

/// What a GPU thread keeps to itself around the statements.
struct ThreadState {
  bool folds = false;                        // every store goes to its variable `running<i>`
  int64_t owners = 1;                        // a scatter skips indices that are not its `owner`'s
  std::map<int, std::string> elements = {};  // variables that stand for its element of a slot
};

/// Writes the inside of a nest's innermost loop: its loads, its arithmetic and its stores. Store
/// number `i`, if the walk holds it in a register, goes to the variable `running<i>`.
void emit_statements(Writer& out, const NestWalk& walk, const ThreadState& thread = {});

}  // namespace loopfuse
