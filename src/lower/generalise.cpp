#include "lower/generalise.h"

#include <algorithm>
#include <bit>
#include <functional>

#include "ir/extents.h"
#include "lower/arguments.h"
#include "lower/lower_sized.h"

namespace loopfuse {
namespace {

/// Where a recording has a size or a number.
struct Spot {
  int64_t* size = nullptr;
  TensorAxis axis = {-1, -1};
  Argument* argument = nullptr;
  int call = -1;
  bool is_listed = false;
  bool is_extent = true;  // whether it is a size or a position, and no shift, axis or count
};

/// Rules only add and multiply these, so a witness may stand in for them.
bool names_an_extent(std::string_view name) {
  constexpr std::string_view kNames[] = {"size",        "sizes",      "shape", "normalized_shape",
                                         "start",       "split_size", "end",   "length",
                                         "split_sizes", "n",          "m"};
  return std::ranges::count(kNames, name) > 0;
}

void add_spots(std::vector<Spot>& spots, Argument& argument, Spot spot) {
  auto& value = argument.value;
  if (std::holds_alternative<int64_t>(value) || std::holds_alternative<double>(value)) {
    spot.argument = &argument;
    spots.push_back(spot);
  } else if (auto* items = std::get_if<std::vector<Argument>>(&value)) {
    spot.is_listed = true;
    for (Argument& item : *items) {
      add_spots(spots, item, spot);
    }
  }
}

std::vector<Spot> spots_of(Recording& recording) {
  std::vector<Spot> spots;
  for (int id = 0; id < count_of(recording.tensors); ++id) {
    RecordedTensor& tensor = recording.tensors[id];
    for (int axis = 0; axis < count_of(tensor.shape); ++axis) {
      if (!tensor.is_weight && tensor.shape[axis] != 0) {
        spots.push_back({.size = &tensor.shape[axis], .axis = {id, axis}});
      }
    }
  }
  for (int call = 0; call < count_of(recording.calls); ++call) {
    for (auto& [name, argument] : recording.calls[call].arguments) {
      add_spots(spots, argument, {.call = call, .is_extent = names_an_extent(name)});
    }
  }
  return spots;
}

/// Null for a float.
int64_t* integer_at(const Spot& spot) {
  return spot.size != nullptr ? spot.size : std::get_if<int64_t>(&spot.argument->value);
}

/// The product of the witnesses that an integer already has as factors.
int64_t witnessed_part(const Recording& recording, int64_t integer) {
  Resizer to_one;
  for (const RecordedExtent& extent : recording.extents) {
    to_one.replace(extent.witness, 1);
  }
  return integer == 0 ? 1 : integer / to_one(integer);
}

double as_double(const Number& number) {
  return std::visit([](auto value) { return static_cast<double>(value); }, number);
}

bool varies(const auto& column) {
  return std::ranges::adjacent_find(column, std::not_equal_to()) != column.end();
}

/// By their bits, so that NaN is like itself, and zero unlike minus zero.
bool varies(const Numbers& column) {
  const auto as_bits = [](const Number& number) {
    return std::visit([](auto value) { return std::bit_cast<int64_t>(value); }, number);
  };
  return std::ranges::adjacent_find(column, std::not_equal_to(), as_bits) != column.end();
}

/// Empty if the column holds a float.
Ints as_integers(const Numbers& column) {
  Ints integers;
  for (const Number& number : column) {
    if (!std::holds_alternative<int64_t>(number)) {
      return {};
    }
    integers.push_back(std::get<int64_t>(number));
  }
  return integers;
}

/// Each spot has a *column*: its value in each relative, and last in the recording itself.
class Comparison {
 public:
  Comparison(Recording recording, const std::vector<Numbers>& relatives, const Fixed& fixed)
      : step_{.recording = std::move(recording)},
        fixed_(fixed),
        spots_(spots_of(step_.recording)),
        columns_(spots_.size()) {
    const Numbers own = numbers_of(step_.recording);
    for (size_t i = 0; i < own.size(); ++i) {
      for (const Numbers& relative : relatives) {
        columns_[i].push_back(relative.at(i));
      }
      columns_[i].push_back(own[i]);
      has_changing_float_ |= varies(columns_[i]) && as_integers(columns_[i]).empty();
    }
  }

  GeneralStep run() && {
    if (!fixed_.all_sizes) {
      find_axes();
    }
    for (size_t i = 0; i < spots_.size(); ++i) {
      if (becomes_input(spots_[i], columns_[i])) {
        replace_by_input(spots_[i], columns_[i]);
      } else if (const Ints column = as_integers(columns_[i]);
                 spots_[i].is_extent && !column.empty()) {
        int64_t& integer = *integer_at(spots_[i]);
        integer = witnessed_part(step_.recording, integer) *
                  in_terms_of(axes_, column).value_or(column.back());
      }
    }
    add_inputs();
    return std::move(step_);
  }

 private:
  /// Shorter columns go first, since the longer ones may be their products.
  void find_axes() {
    std::set<Ints> columns;
    std::set<Ints> fixed_columns;
    std::set<Ints> given;
    Ints taken;
    for (size_t i = 0; i < spots_.size(); ++i) {
      if (const int64_t* integer = integer_at(spots_[i])) {
        taken.push_back(*integer);
      }
      if (spots_[i].size != nullptr) {
        columns.insert(as_integers(columns_[i]));
      }
      if (std::ranges::count(step_.recording.inputs, spots_[i].axis.first, &RecordedInput::tensor) >
          0) {
        given.insert(as_integers(columns_[i]));
      }
      if (fixed_.axes.contains(spots_[i].axis)) {
        fixed_columns.insert(as_integers(columns_[i]));
      }
    }
    int64_t witness = kLargestShift;
    for (const Ints& column : columns) {
      if (in_terms_of(axes_, column)) {
        continue;
      }
      if (fixed_columns.contains(column)) {
        axes_.push_back({column, column.back()});
        continue;
      }
      witness = fresh_witness(witness, taken);
      RecordedExtent extent{.witness = witness, .tensor = take_input(column.back())};
      tie(extent, column, given);
      new_extents_.push_back(extent);
      axes_.push_back({column, witness});
    }
  }

  /// Two `given` axes, which inputs have, may well have kept their distance by chance.
  void tie(RecordedExtent& extent, const Ints& column, const std::set<Ints>& given) const {
    for (const RecordedExtent& shorter : new_extents_) {
      Ints excess = std::ranges::find(axes_, shorter.witness, &ComparedAxis::stand_in)->lengths;
      const bool may_tie = fixed_.differences || !given.contains(column) || !given.contains(excess);
      std::ranges::transform(column, excess, excess.begin(), std::minus());
      if (may_tie && extent.exceeded == 0 && !varies(excess)) {
        extent.exceeded = shorter.witness;
        extent.excess = excess.back();
      }
    }
  }

  /// If kernels are built anew anyway, they also take the floats that have not changed yet. Those
  /// that rules make short work of stay: zero, one and exponents.
  [[nodiscard]] bool becomes_input(const Spot& spot, const Numbers& column) const {
    if (spot.argument == nullptr || spot.is_listed || fixed_.calls.contains(spot.call)) {
      return false;
    }
    if (const int64_t* integer = integer_at(spot)) {
      return varies(column) && witnessed_part(step_.recording, *integer) == 1;
    }
    const double number = as_double(column.back());
    const bool is_special =
        number == 0 || number == 1 || base_name(step_.recording.calls[spot.call]) == "pow";
    return varies(column) || (!is_special && (has_changing_float_ || !new_extents_.empty()));
  }

  /// A schedule of floats may pass through integers, which should need no kernel of their own.
  void replace_by_input(const Spot& spot, const Numbers& column) {
    const auto is_float_tensor = [&](int tensor) {
      return step_.recording.tensors[tensor].dtype.starts_with("float");
    };
    const std::set<int> operands = operands_of(step_.recording.calls[spot.call]);
    const bool is_float = as_integers(column).empty() && !operands.empty() &&
                          std::ranges::all_of(operands, is_float_tensor);
    spot.argument->value =
        NumberId{take_input(is_float ? as_double(column.back()) : column.back())};
    step_.calls.insert(spot.call);
  }

  /// Gives the tensor that will hold the number. Adding it now would move the spots.
  int take_input(Number number) {
    step_.numbers.push_back(number);
    return count_of(step_.recording.tensors) + count_of(step_.numbers) - 1;
  }

  void add_inputs() {
    Recording& recording = step_.recording;
    for (const Number& number : step_.numbers) {
      const int tensor = count_of(recording.tensors);
      const char* dtype = std::holds_alternative<double>(number) ? "float64" : "int64";
      recording.tensors.push_back({.dtype = dtype, .shape = {}, .root = tensor});
      recording.inputs.push_back({.tensor = tensor});
    }
    recording.extents.insert(recording.extents.end(), new_extents_.begin(), new_extents_.end());
  }

  GeneralStep step_;
  const Fixed& fixed_;
  std::vector<Spot> spots_;
  std::vector<Numbers> columns_;
  bool has_changing_float_ = false;
  std::vector<ComparedAxis> axes_;  // a fixed one stands for its last length
  std::vector<RecordedExtent> new_extents_;
};

}  // namespace

Recording outline_of(Recording recording) {
  for (const Spot& spot : spots_of(recording)) {
    if (int64_t* integer = integer_at(spot)) {
      *integer = witnessed_part(recording, *integer);
    } else {
      spot.argument->value = int64_t{1};
    }
  }
  // A front end picks its witnesses to suit the other sizes.
  Resizer to_first_primes;
  int64_t prime = 1;
  for (const RecordedExtent& extent : recording.extents) {
    prime = fresh_witness(prime, {});
    to_first_primes.replace(extent.witness, prime);
  }
  return resized(std::move(recording), to_first_primes);
}

Numbers numbers_of(Recording recording) {
  Numbers numbers;
  for (const Spot& spot : spots_of(recording)) {
    if (const int64_t* integer = integer_at(spot)) {
      numbers.emplace_back(*integer / witnessed_part(recording, *integer));
    } else {
      numbers.emplace_back(std::get<double>(spot.argument->value));
    }
  }
  return numbers;
}

GeneralStep generalise(Recording recording, const std::vector<Numbers>& relatives,
                       const Fixed& fixed) {
  return Comparison(std::move(recording), relatives, fixed).run();
}

}  // namespace loopfuse
