#pragma once

#include <concepts>
#include <iterator>

// What keeps the tables of ops and dtypes complete.
namespace loopfuse {

/// A column with no default: a row that leaves it out does not compile.
template <class T>
struct Required {
  constexpr Required(const std::convertible_to<T> auto& given)  // NOLINT(*-explicit-*)
      : value(given) {}
  constexpr operator T() const { return value; }  // NOLINT(*-explicit-*)
  constexpr const T* operator->() const { return &value; }

  T value;
};

/// Whether the table has one row for each enumerator up to `last`, in order.
template <class Table, class Row, class Enum>
constexpr bool follows_enum(const Table& table, Enum Row::* key, Enum last) {
  size_t position = 0;
  for (const Row& row : table) {
    if (static_cast<size_t>(row.*key) != position++) {
      return false;
    }
  }
  return position == static_cast<size_t>(last) + 1;
}

}  // namespace loopfuse
