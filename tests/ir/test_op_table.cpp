#include <doctest/doctest.h>

#include "ir/checks.h"
#include "ir/row_rules.h"

namespace loopfuse::testing {
namespace {

// Each of these builds a row of the op table with one column left out.
template <class Row>
concept NeedsNoRows = requires {
  Row{.op = Op::Sum,
      .name = "",
      .kind = OpKind::Structured,
      .arity = 1,
      .recompute = Recompute::Costly,
      .check = checks::reduction,
      .vjp = kNoDerivative,
      .jvp = Tangent::None};
};

template <class Row>
concept NeedsNoCost = requires {
  Row{.op = Op::Sum,
      .name = "",
      .kind = OpKind::Structured,
      .arity = 1,
      .rows = rows::kMixesAll,
      .check = checks::reduction,
      .vjp = kNoDerivative,
      .jvp = Tangent::None};
};

template <class Row>
concept NeedsNoCheck = requires {
  Row{.op = Op::Sum,
      .name = "",
      .kind = OpKind::Structured,
      .arity = 1,
      .rows = rows::kMixesAll,
      .recompute = Recompute::Costly,
      .vjp = kNoDerivative,
      .jvp = Tangent::None};
};

template <class Row>
concept NeedsNoDerivative = requires {
  Row{.op = Op::Sum,
      .name = "",
      .kind = OpKind::Structured,
      .arity = 1,
      .rows = rows::kMixesAll,
      .recompute = Recompute::Costly,
      .check = checks::reduction,
      .jvp = Tangent::None};
};

template <class Row>
concept NeedsNoTangent = requires {
  Row{.op = Op::Sum,
      .name = "",
      .kind = OpKind::Structured,
      .arity = 1,
      .rows = rows::kMixesAll,
      .recompute = Recompute::Costly,
      .check = checks::reduction,
      .vjp = kNoDerivative};
};

template <class Row>
concept TakesAll = requires {
  Row{.op = Op::Sum,
      .name = "",
      .kind = OpKind::Structured,
      .arity = 1,
      .rows = rows::kMixesAll,
      .recompute = Recompute::Costly,
      .check = checks::reduction,
      .vjp = kNoDerivative,
      .jvp = Tangent::None};
};

TEST_CASE("a row of the op table compiles only if it is complete") {
  CHECK(TakesAll<OpInfo>);
  CHECK_FALSE(NeedsNoRows<OpInfo>);
  CHECK_FALSE(NeedsNoCost<OpInfo>);
  CHECK_FALSE(NeedsNoCheck<OpInfo>);
  CHECK_FALSE(NeedsNoDerivative<OpInfo>);
  CHECK_FALSE(NeedsNoTangent<OpInfo>);
}

}  // namespace
}  // namespace loopfuse::testing
