#include "lower/rules.h"

#include <iterator>
#include <map>
#include <sstream>

namespace loopfuse {
namespace {

using RuleIndex = std::map<std::string, Rule, std::less<>>;

/// The ops whose rules only move, add, multiply and divide, and so hold for complex tensors too.
constexpr std::string_view kHoldForComplex =
    "add sub subtract rsub mul multiply div divide true_divide neg negative square reciprocal "
    "addcmul addcdiv where masked_fill loopfuse::branch sum mean prod cumsum cumprod trace "
    "mm bmm matmul mv dot outer addmm addmv addr baddbmm addbmm linear einsum "
    "alias lift_fresh detach view view_as _unsafe_view _reshape_alias unflatten squeeze unsqueeze "
    "expand expand_as broadcast_to permute transpose t mT movedim slice narrow select split "
    "unsafe_split split_with_sizes chunk unbind unfold diagonal broadcast_tensors contiguous "
    "reshape flatten to type_as clone _to_copy copy slice_scatter select_scatter diag_embed diag "
    "cat stack repeat tile roll flip constant_pad_nd tril triu "
    "loopfuse::prefix loopfuse::unprefix loopfuse::store loopfuse::select loopfuse::place "
    "gather scatter scatter_add index_select index_add index_copy index index_put _index_put_impl "
    "zeros zeros_like new_zeros zero empty empty_like new_empty empty_strided ones ones_like "
    "new_ones full full_like new_full fill scalar_tensor eye";

std::vector<std::string> words_of(std::string_view names) {
  std::istringstream stream{std::string(names)};
  return {std::istream_iterator<std::string>(stream), {}};
}

RuleIndex index_rules(std::initializer_list<Rules (*)()> tables) {
  RuleIndex index;
  for (const auto table : tables) {
    for (const Rule& rule : table()) {
      for (const std::string& name : words_of(rule.names())) {
        expect(index.emplace(name, rule).second, "an ATen op has two rules");
      }
    }
  }
  return index;
}

RuleIndex index_complex_rules() {
  RuleIndex index = index_rules({complex_rules});
  for (const std::string& name : words_of(kHoldForComplex)) {
    const Rule* rule = find_rule(name);
    expect(rule != nullptr && index.emplace(name, *rule).second, "an ATen op is listed wrongly");
  }
  return index;
}

const Rule* look_up(const RuleIndex& index, std::string_view base_name) {
  const auto found = index.find(base_name);
  return found != index.end() ? &found->second : nullptr;
}

}  // namespace

const Rule* find_rule(std::string_view base_name) {
  static const RuleIndex index =
      index_rules({activation_rules, arithmetic_rules, cell_rules, einsum_rules, factory_rules,
                   function_rules, indexing_rules, layout_rules, linear_algebra_rules, loss_rules,
                   norm_rules, ordering_rules, product_rules, reduction_rules, resampling_rules,
                   scatter_rules, special_rules, view_rules, window_rules});
  return look_up(index, base_name);
}

const Rule* find_complex_rule(std::string_view base_name) {
  static const RuleIndex index = index_complex_rules();
  return look_up(index, base_name);
}

}  // namespace loopfuse
