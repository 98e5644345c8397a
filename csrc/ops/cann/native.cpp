// Reading the table: which overloads a row stands for, and which calls it takes.
#include <sstream>

#include "ops/cann/table.h"

namespace npu::ops::aclnn {
namespace {

bool has_same_inputs(const c10::FunctionSchema& a, const c10::FunctionSchema& b) {
  const auto inputs = [](const c10::FunctionSchema& schema) {
    std::vector<std::string> found;
    for (const c10::Argument& each : schema.arguments()) {
      if (!each.is_out()) found.push_back(each.type()->str());
    }
    return found;
  };
  return inputs(a) == inputs(b);
}

std::string without_underscore(const std::string& name) {
  return name.ends_with('_') ? name.substr(0, name.size() - 1) : name;
}

std::unordered_map<c10::OperatorName, std::vector<const Native*>> index_table() {
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  std::unordered_multimap<std::string, c10::OperatorName> families;
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    families.emplace(without_underscore(name.name), name);
  }
  std::unordered_map<c10::OperatorName, std::vector<const Native*>> found;
  for (const Native& row : table()) {
    const auto add = [&](const c10::OperatorName& name) {
      std::vector<const Native*>& rows = found[name];
      if (rows.empty() || rows.back() != &row) rows.push_back(&row);
    };
    std::istringstream words(row.names);
    for (std::string word; words >> word;) {
      const bool is_aten = !word.starts_with("npu::");
      const size_t dot = word.find('.');
      const c10::OperatorName name((is_aten ? "aten::" : "") + word.substr(0, dot),
                                   dot == word.npos ? "" : word.substr(dot + 1));
      add(name);
      if (!is_aten) continue;  // Python defines those later, and they have one form.
      const c10::FunctionSchema& schema = dispatcher.findSchema(name).value().schema();
      const auto [begin, end] = families.equal_range(without_underscore(name.name));
      for (auto relative = begin; relative != end; ++relative) {
        // ATen makes up the forms that have no kernel on the CPU from those that have.
        const auto op = dispatcher.findSchema(relative->second);
        if (op && op->hasKernelForDispatchKey(c10::DispatchKey::CPU) &&
            has_same_inputs(op->schema(), schema)) {
          add(relative->second);
        }
      }
    }
  }
  return found;
}

}  // namespace

const std::unordered_map<c10::OperatorName, std::vector<const Native*>>& natives() {
  static const auto& by_name = *new auto(index_table());
  return by_name;
}

bool Native::takes(const Call& call) const {
  bool fits = true;
  for (const c10::IValue& value : call.values) {
    fits = fits && (!value.isComplexDouble() || has(types, at::kComplexFloat));
    for_each_tensor(value, [&](const Tensor& each) {
      fits = fits && each.dim() <= kMostDimensions && !each.is_conj() && !each.is_neg() &&
             has(kUsual | types, each.scalar_type());
    });
  }
  if (!fits || !call.first().defined()) return false;
  // An elementwise operator takes its result's device from its operands, and others need theirs.
  if (call.all_inputs([](const Tensor& each) { return each.is_cpu(); }) &&
      (formula != nullptr || call.first().is_cpu())) {
    return false;
  }
  return has(types, arithmetic_type(call, promotion)) && (condition == nullptr || condition(call));
}

Results Native::run(const Call& call) const {
  if (formula == nullptr) return kernel(call);
  const Operands operands(call, promotion);
  if (operands.out.numel() > 0) formula(operands);
  return {operands.finish()};
}

}  // namespace npu::ops::aclnn
