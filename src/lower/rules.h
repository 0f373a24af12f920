#pragma once

#include "lower/arguments.h"

namespace loopfuse {

/// Whether an op's results share memory with its first argument.
enum class Sharing : uint8_t {
  None,
  View,
  Unknown,  // it depends on strides, which a recording lacks
};

/// Writes some ATen ops in terms of primitives. A rule may leave out, or leave empty, the results
/// that only PyTorch's own backward reads.
class Rule {
 public:
  using One = Value (*)(const Arguments&);
  using Many = Values (*)(const Arguments&);

  /// `names` holds base names, separated by spaces.
  Rule(std::string_view names, One lower, Sharing sharing = Sharing::None)
      : names_(names), one_(lower), sharing_(sharing) {}
  Rule(std::string_view names, Many lower, Sharing sharing = Sharing::None)
      : names_(names), many_(lower), sharing_(sharing) {}

  [[nodiscard]] std::string_view names() const { return names_; }
  [[nodiscard]] Sharing sharing() const { return sharing_; }
  Values operator()(const Arguments& call) const {
    return one_ != nullptr ? Values{one_(call)} : many_(call);
  }

 private:
  std::string_view names_;
  One one_ = nullptr;
  Many many_ = nullptr;
  Sharing sharing_;
};

using Rules = std::vector<Rule>;

/// Null if there is none.
const Rule* find_rule(std::string_view base_name);
/// Likewise, for a call with complex tensors or numbers.
const Rule* find_complex_rule(std::string_view base_name);

Rules activation_rules();
Rules arithmetic_rules();
Rules cell_rules();
Rules complex_rules();
Rules einsum_rules();
Rules factory_rules();
Rules function_rules();
Rules indexing_rules();
Rules layout_rules();
Rules linear_algebra_rules();
Rules loss_rules();
Rules norm_rules();
Rules ordering_rules();
Rules product_rules();
Rules reduction_rules();
Rules resampling_rules();
Rules scatter_rules();
Rules special_rules();
Rules view_rules();
Rules window_rules();

}  // namespace loopfuse
