#include "protocol/signature.h"

#include <map>

namespace encoding_server {
namespace {

size_t position_of(const std::string& name, const std::vector<TensorSpec>& specs) {
  for (size_t position = 0; position < specs.size(); ++position) {
    if (name == specs[position].name || name == input_name(position)) return position;
  }
  throw Refusal(Status::kBadRequest, "the model has no input '", name, "'; its inputs are ",
                names_of(specs));
}

// Holds each symbol to the value that the first size with it implies.
class ShapeChecker {
 public:
  void check(const Tensor& tensor, const TensorSpec& spec) {
    if (!spec.dimensions) return;
    const std::vector<Dimension>& dimensions = *spec.dimensions;
    require(tensor.shape.size() == dimensions.size(), "input '", tensor.name,
            "' must have the shape ", to_text(spec.shape()), ", but has ", to_text(tensor.shape));
    for (size_t axis = 0; axis < dimensions.size(); ++axis) {
      check_size(tensor.shape[axis], dimensions[axis],
                 concat("dimension ", axis, " of input '", tensor.name, "'"));
    }
  }

 private:
  struct Binding {
    int64_t value;
    std::string place;
  };

  void check_size(int64_t size, const Dimension& dimension, const std::string& place) {
    const auto& [symbol, scale, offset, least, most] = dimension;
    if (symbol.empty()) {
      require(size == offset, place, " must be ", offset, ", but is ", size);
      return;
    }
    require(size >= least, place, " must be at least ", least, ", but is ", size);
    require(size <= most, place, " must be at most ", most, ", but is ", size);
    require((size - offset) % scale == 0, place, " must be ", offset, " plus a multiple of ", scale,
            ", but is ", size);
    const Binding& first =
        bindings_.try_emplace(symbol, Binding{(size - offset) / scale, place}).first->second;
    const int64_t expected = scale * first.value + offset;
    require(size == expected, place, " must be ", expected, " to agree with ", first.place,
            ", but is ", size);
  }

  std::map<std::string, Binding> bindings_;
};

}  // namespace

Shape TensorSpec::shape() const {
  if (!dimensions) return {-1};
  Shape sizes;
  for (const Dimension& dimension : *dimensions) {
    sizes.push_back(dimension.symbol.empty() ? dimension.offset : -1);
  }
  return sizes;
}

Arguments bind_inputs(const Signature& signature, const std::vector<Tensor>& inputs) {
  const std::vector<TensorSpec>& specs = signature.inputs;
  Arguments arguments(specs.size());
  ShapeChecker shapes;
  for (const Tensor& input : inputs) {
    const size_t position = position_of(input.name, specs);
    const TensorSpec& spec = specs[position];
    require(arguments[position] == nullptr, "input '", spec.name, "' is given twice");
    require(spec.datatype.empty() || spec.datatype == input.datatype.name, "input '", input.name,
            "' must be ", spec.datatype, ", but is ", input.datatype.name);
    shapes.check(input, spec);
    arguments[position] = &input;
  }
  for (size_t position = 0; position < specs.size(); ++position) {
    require(arguments[position] != nullptr || specs[position].is_optional, "input '",
            specs[position].name, "' is missing");
  }
  return arguments;
}

}  // namespace encoding_server
