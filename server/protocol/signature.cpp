#include "protocol/signature.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <optional>

namespace encoding_server {
namespace {

using Specs = std::vector<TensorSpec>;
using Items = std::map<size_t, const Tensor*>;
using Slot = std::pair<size_t, size_t>;  // an input's position, and an item if it is a list

std::optional<size_t> number_after(std::string_view prefix, std::string_view name) {
  if (!name.starts_with(prefix)) return std::nullopt;
  uint32_t number = 0;
  const auto [stop, error] = std::from_chars(name.begin() + prefix.size(), name.end(), number);
  return error == std::errc() && stop == name.end() ? std::optional<size_t>(number) : std::nullopt;
}

std::optional<Slot> slot_named(const std::string& name, const Specs& specs) {
  for (size_t position = 0; position < specs.size(); ++position) {
    const auto item = number_after(specs[position].name + '.', name);
    if (item && specs[position].is_list) return Slot{position, *item};
    if (name == specs[position].name) return Slot{position, 0};
  }
  return std::nullopt;
}

// The first list takes all numbers but the last few, which go to the unnamed inputs after it.
Slot slot_numbered(size_t number, size_t last, const Specs& specs,
                   const std::vector<Items>& named) {
  const size_t list = std::ranges::find(specs, true, &TensorSpec::is_list) - specs.begin();
  if (number < list) return {number, 0};
  for (size_t position = specs.size() - 1; position > list; --position) {
    const TensorSpec& spec = specs[position];
    if (spec.is_optional || !named[position].empty()) continue;
    require(!spec.is_list, "numbers do not tell where the list '", spec.name,
            "' begins; name its tensors '", spec.name, ".0', '", spec.name, ".1' and so on");
    if (number == last--) return {position, 0};
  }
  return {list, number - list};
}

std::vector<Items> sort_inputs(const Specs& specs, const std::vector<Tensor>& inputs) {
  std::vector<Items> sorted(specs.size());
  const auto put = [&](Slot slot, const Tensor* input) {
    require(sorted[slot.first].emplace(slot.second, input).second, "input '",
            specs[slot.first].name, "' is given twice");
  };
  const bool has_list = std::ranges::any_of(specs, &TensorSpec::is_list);
  std::multimap<size_t, const Tensor*> numbered;
  for (const Tensor& input : inputs) {
    const auto number = number_after("INPUT__", input.name);
    if (const auto slot = slot_named(input.name, specs)) {
      put(*slot, &input);
    } else if (number && (has_list || *number < specs.size())) {
      numbered.emplace(*number, &input);
    } else {
      throw Refusal(Status::kBadRequest, "the model has no input '", input.name,
                    "'; its inputs are ", names_of(specs));
    }
  }
  const std::vector<Items> named = sorted;
  for (const auto& [number, input] : numbered) {
    put(slot_numbered(number, numbered.rbegin()->first, specs, named), input);
  }
  return sorted;
}

// Each symbol's value, and the size that first implied it.
using Symbols = std::map<std::string, std::pair<int64_t, std::string>>;

void check_size(int64_t size, const Dimension& dimension, const std::string& place,
                Symbols& symbols) {
  const auto& [symbol, scale, offset, least, most] = dimension;
  if (symbol.empty()) {
    require(size == offset, place, " must be ", offset, ", but is ", size);
    return;
  }
  require(size >= least, place, " must be at least ", least, ", but is ", size);
  require(size <= most, place, " must be at most ", most, ", but is ", size);
  require((size - offset) % scale == 0, place, " must be ", offset, " plus a multiple of ", scale,
          ", but is ", size);
  const auto& [value, first] =
      symbols.try_emplace(symbol, (size - offset) / scale, place).first->second;
  require(size == scale * value + offset, place, " must be ", scale * value + offset,
          " to agree with ", first, ", but is ", size);
}

void check(const Tensor& input, const TensorSpec& spec, Symbols& symbols) {
  if (spec.datatype.empty()) return;
  require(spec.datatype == input.datatype.name, "input '", input.name, "' must be ", spec.datatype,
          ", but is ", input.datatype.name);
  require(input.shape.size() == spec.dimensions.size(), "input '", input.name,
          "' must have the shape ", c10::IntArrayRef(spec.shape()), ", but has ",
          c10::IntArrayRef(input.shape));
  for (size_t axis = 0; axis < input.shape.size(); ++axis) {
    check_size(input.shape[axis], spec.dimensions[axis],
               concat("dimension ", axis, " of input '", input.name, "'"), symbols);
  }
}

double floor_divide(double a, double b) { return std::floor(a / b); }

// In doubles, which hold every size exactly and cannot trap.
bool holds(const std::vector<std::string>& postfix, const Symbols& symbols) {
  static const std::map<std::string, std::function<double(double, double)>> kOperators{
      {"+", std::plus()},       {"*", std::multiplies()}, {"/", std::divides()},
      {"//", floor_divide},     {"==", std::equal_to()},  {"<=", std::less_equal()},
      {"max", std::ranges::max}};
  std::vector<double> stack;
  for (const std::string& token : postfix) {
    if (kOperators.contains(token)) {
      double& left = stack.at(stack.size() - 2);
      left = kOperators.at(token)(left, stack.back());
      stack.pop_back();
    } else {
      stack.push_back(symbols.contains(token) ? static_cast<double>(symbols.at(token).first)
                                              : std::stod(token));
    }
  }
  return stack.at(0) != 0;
}

}  // namespace

Shape TensorSpec::shape() const {
  if (datatype.empty()) return {-1};
  Shape sizes;
  for (const Dimension& dimension : dimensions) {
    sizes.push_back(dimension.symbol.empty() ? dimension.offset : -1);
  }
  return sizes;
}

Arguments bind_inputs(const Signature& signature, const std::vector<Tensor>& inputs) {
  Arguments arguments;
  Symbols symbols;
  for (const Items& items : sort_inputs(signature.inputs, inputs)) {
    const TensorSpec& spec = signature.inputs[arguments.size()];
    require(!items.empty() || spec.is_optional, "input '", spec.name, "' is missing");
    std::vector<const Tensor*>& argument = arguments.emplace_back();
    for (const auto& [item, input] : items) {
      require(item == argument.size(), "item ", argument.size(), " of input '", spec.name,
              "' is missing");
      check(*input, spec, symbols);
      argument.push_back(input);
    }
  }
  for (const auto& [text, postfix] : signature.guards) {
    require(holds(postfix, symbols), "the inputs' sizes must satisfy ", text);
  }
  return arguments;
}

}  // namespace encoding_server
