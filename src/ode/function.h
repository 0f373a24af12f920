#pragma once

#include <functional>

#include "autodiff/activity.h"

// A function is a Loop without carries. Solvers copy it, and its derivatives, into their own loops.
namespace loopfuse::ode {

/// Copies the live nodes of `source` into `graph`, except those that `copies` already maps.
void copy_nodes(const Loop& source, Graph& graph, std::map<Id, Value>& copies);

void add_results(Loop& function, const Values& results);

/// Its results, in the graph of the arguments.
Values call(const Loop& function, const Values& arguments);

/// Builds results in the graph of its arguments. It must use no other Value.
using Formula = std::function<Values(const Values&)>;

/// The function that `formula` builds, for arguments like these. The first `moving` of them change
/// from step to step.
Loop trace(const Formula& formula, const Values& arguments, int moving);

/// The gradient of each `wanted` argument, in order, given one for each result. That of an argument
/// that is not moving is the sum over all steps, and so is known only after them.
Values pull_back(const Loop& function, const Values& arguments, const PortSet& wanted,
                 const Values& cotangents);

/// The tangent of each result, given those of the first arguments. With `members`, all of those
/// have a first axis of that length, and so do the results. An empty tangent stands for zero.
Values push_forward(const Loop& function, const Values& arguments, const Values& tangents,
                    int64_t members = 0);

/// Throws Unsupported unless the derivatives above can themselves be differentiated.
void require_smooth(const Loop& function, std::string_view name);

}  // namespace loopfuse::ode
