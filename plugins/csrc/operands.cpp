#include "operands.h"

#include <cstring>
#include <stdexcept>
#include <string>

namespace mbuild {

void Operands::require(bool condition, const char* problem) const {
  if (!condition) throw std::invalid_argument(std::string(op) + ": " + problem);
}

int64_t Operands::width(size_t index) const {
  require(index < activations.size, "a buffer is missing");
  return activations.items[index]->matrix.columns;
}

Matrix Operands::matrix(size_t index, int64_t columns, bool per_sample) const {
  require(width(index) == columns && activations.items[index]->per_sample == per_sample,
          "a buffer has the wrong shape");
  return activations.items[index]->matrix;
}

Matrix Operands::matrix(size_t index, int64_t columns) const {
  require(activations.size > 0, "a buffer is missing");
  return matrix(index, columns, activations.items[0]->per_sample);
}

const void* Operands::weight(size_t index, size_t bytes) const {
  require(index < weights.size && weights.items[index].size == bytes,
          "a weight is missing or has the wrong size");
  return weights.items[index].data;
}

const float* Operands::floats(size_t index, int64_t size) const {
  return static_cast<const float*>(weight(index, size * sizeof(float)));
}

Operands Operands::weights_from(size_t index) const {
  require(index < weights.size, "a weight is missing");
  Operands rest = *this;
  rest.weights = {weights.items + index, weights.size - index};
  return rest;
}

bool Operands::has_attribute(const char* name) const {
  for (size_t i = 0; i < attributes.size; ++i) {
    if (std::strcmp(attributes.items[i].name, name) == 0) return true;
  }
  return false;
}

double Operands::attribute(const char* name) const {
  for (size_t i = 0; i < attributes.size; ++i) {
    if (std::strcmp(attributes.items[i].name, name) == 0) return attributes.items[i].value;
  }
  throw std::invalid_argument(std::string(op) + ": the attribute " + name + " is missing");
}

const StepContext& Operands::step() const {
  require(context != nullptr, "this op runs only in a decoder step");
  return *context;
}

}  // namespace mbuild
