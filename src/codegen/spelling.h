#pragma once

#include "codegen/schedule.h"

// How generated code names types and numbers.
namespace loopfuse {

std::string_view c_type(DType dtype);
std::string_view spelling(Combine combine);

/// Hexadecimal, so that no digit is lost.
std::string literal(double number, DType dtype, Dialect dialect);

/// The value that `combine` starts from.
std::string identity(Combine combine, DType dtype, Dialect dialect);

}  // namespace loopfuse
