#include "lower/rules.h"

#include <map>
#include <sstream>

namespace loopfuse {
namespace {

using RuleIndex = std::map<std::string, Rule, std::less<>>;

RuleIndex index_rules() {
  RuleIndex index;
  for (const auto table : {activation_rules, arithmetic_rules, cell_rules, einsum_rules,
                           factory_rules, function_rules, indexing_rules, layout_rules, loss_rules,
                           norm_rules, product_rules, reduction_rules, view_rules, window_rules}) {
    for (const Rule& rule : table()) {
      std::istringstream names{std::string(rule.names())};
      for (std::string name; names >> name;) {
        expect(index.emplace(name, rule).second, "an ATen op has two rules");
      }
    }
  }
  return index;
}

}  // namespace

const Rule* find_rule(std::string_view base_name) {
  static const RuleIndex index = index_rules();
  const auto found = index.find(base_name);
  return found != index.end() ? &found->second : nullptr;
}

}  // namespace loopfuse
