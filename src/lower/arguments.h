#pragma once

#include <set>

#include "lower/aliasing.h"

namespace loopfuse {

/// The op's name without `aten::` and without the mark of an in-place call.
std::string_view base_name(const Call& call);

/// The tensors among its arguments.
std::set<int> operands_of(const Call& call);

/// Wraps a negative axis.
int wrap_axis(int64_t axis, int rank);

/// A call's arguments by their names in the schema, and the types of its results. An argument
/// that this overload lacks reads as absent, so one rule serves all overloads.
class Arguments {
 public:
  using Name = std::string_view;

  Arguments(const Call& call, TensorStore& store, Graph& graph);

  /// The same call on another first argument, which is how a view is replayed.
  [[nodiscard]] Arguments applied_to(Value source) const;

  [[nodiscard]] Graph& graph() const { return *graph_; }
  [[nodiscard]] Name op() const { return base_name(*call_); }
  /// The tensor that the call overwrites, or -1.
  [[nodiscard]] int target() const { return target_; }
  [[nodiscard]] int result_count() const { return count_of(call_->results); }
  [[nodiscard]] DType result_dtype() const { return store_->dtype(result(0)); }
  [[nodiscard]] const Shape& result_shape(int which = 0) const {
    return store_->shape(result(which));
  }
  /// The type that PyTorch computes in. Only in place can it be wider than the result's.
  [[nodiscard]] DType working_dtype() const;
  /// PyTorch's promotion of these tensors and numbers.
  [[nodiscard]] DType promoted(const std::vector<Name>& names) const;

  /// Whether any of its tensors or numbers is complex.
  [[nodiscard]] bool has_complex() const;
  [[nodiscard]] bool splits_ties() const { return store_->recording().splits_ties; }

  [[nodiscard]] bool has(Name name) const;
  [[nodiscard]] bool is_tensor(Name name) const { return get<TensorId>(name) != nullptr; }
  /// The first argument, whatever its name.
  [[nodiscard]] Value source() const { return tensor(call_->arguments.at(0).first); }
  /// Empty if the argument is None.
  [[nodiscard]] Value tensor(Name name) const;
  /// A tensor or a number, converted.
  [[nodiscard]] Value as(Name name, DType dtype) const;
  [[nodiscard]] Value as(Name name, DType dtype, double otherwise) const;
  /// As `as`. Beside narrow integers, a number first overflows as it would in their type.
  [[nodiscard]] Value operand(Name name, DType dtype) const;
  /// A tensor or a number, converted for arithmetic.
  Value operator[](Name name) const;
  /// Each None, and each tensor with no elements, is an empty Value.
  [[nodiscard]] Values tensors(Name name) const;
  /// Positions in the recording; -1 for None.
  [[nodiscard]] std::vector<int> tensor_ids(Name name) const;

  // These make the number a part of the kernel, so that each value needs a build.
  [[nodiscard]] double number(Name name) const;
  [[nodiscard]] double number(Name name, double otherwise) const;
  [[nodiscard]] int64_t integer(Name name) const;
  [[nodiscard]] int64_t integer(Name name, int64_t otherwise) const;
  [[nodiscard]] bool flag(Name name) const { return integer(name, 0) != 0; }
  /// Empty unless the argument is a string.
  [[nodiscard]] std::string string(Name name) const;
  /// A single integer is a list of one, and None is an empty list.
  [[nodiscard]] Ints integers(Name name) const;
  [[nodiscard]] int axis(Name name, int rank) const { return wrap_axis(integer(name), rank); }
  /// The axes of a reduction: all of them, if none is given.
  [[nodiscard]] Ints axes(Name name, int rank) const;

  /// Throws Unsupported, saying that this op is not fused with `feature`.
  [[noreturn]] void refuse(std::string_view feature) const;

 private:
  [[nodiscard]] const Argument& find(Name name) const;
  [[nodiscard]] int result(int which) const {
    return target_ >= 0 ? target_ : call_->results.at(which);
  }
  template <class T>
  [[nodiscard]] const T* get(Name name) const {
    return std::get_if<T>(&find(name).value);
  }

  const Call* call_;
  TensorStore* store_;
  Graph* graph_;
  int target_ = -1;
  Value source_;
};

}  // namespace loopfuse
