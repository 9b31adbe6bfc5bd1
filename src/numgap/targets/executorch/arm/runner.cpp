// Loads one program, and feeds it each call of an input file in order.
//
// Usage: runner PROGRAM INPUTS OUTPUTS [WEIGHTS]
//
// Both files are lists of calls. A call is its number of values, and then each value's kind and
// contents. Numbers are 64 bits wide. A tensor has its element type, its number of dimensions, its
// sizes, its order of dimensions, its number of bytes, and those bytes.

#include <executorch/extension/module/module.h>
#include <executorch/extension/tensor/tensor.h>

#include <cstdint>
#include <fstream>
#include <iostream>
#include <vector>

using executorch::aten::ScalarType;
using executorch::extension::Module;
using executorch::extension::TensorPtr;
using executorch::runtime::Error;
using executorch::runtime::EValue;

namespace {

enum Kind : int64_t { kNone, kBool, kInt, kDouble, kTensor };

// XNNPACK's kernels read a little past the end of a tensor.
constexpr size_t kPadding = 128;

template <typename T = int64_t>
T read(std::istream& file) {
  T value{};
  file.read(reinterpret_cast<char*>(&value), sizeof value);
  return value;
}

template <typename T = int64_t>
void write(std::ostream& file, std::common_type_t<T> value) {
  file.write(reinterpret_cast<const char*>(&value), sizeof value);
}

// The memory of one call's tensors, which the program may still refer to in the next.
struct Inputs {
  std::vector<std::vector<char>> buffers;
  std::vector<TensorPtr> tensors;
  std::vector<EValue> values;

  void read_tensor(std::istream& file) {
    const auto type = static_cast<ScalarType>(read(file));
    std::vector<executorch::aten::SizesType> sizes(read(file));
    std::vector<executorch::aten::DimOrderType> order(sizes.size());
    for (auto& size : sizes) size = read(file);
    for (auto& dimension : order) dimension = read(file);
    const size_t bytes = read(file);
    auto& buffer = buffers.emplace_back(bytes + kPadding);
    file.read(buffer.data(), bytes);
    tensors.push_back(
        executorch::extension::make_tensor_ptr(sizes, buffer.data(), order, {}, type));
    values.emplace_back(*tensors.back());
  }

  void read_value(std::istream& file) {
    switch (read(file)) {
      case kBool: values.emplace_back(read(file) != 0); break;
      case kInt: values.emplace_back(read(file)); break;
      case kDouble: values.emplace_back(read<double>(file)); break;
      case kTensor: read_tensor(file); break;
      default: values.emplace_back();
    }
  }
};

void write_value(std::ostream& file, const EValue& value) {
  if (value.isTensor()) {
    const auto& tensor = value.toTensor();
    write(file, kTensor);
    write(file, static_cast<int64_t>(tensor.scalar_type()));
    write(file, tensor.dim());
    for (const auto size : tensor.sizes()) write(file, size);
    for (const auto dimension : tensor.dim_order()) write(file, dimension);
    write(file, tensor.nbytes());
    file.write(tensor.const_data_ptr<char>(), tensor.nbytes());
  } else if (value.isDouble()) {
    write(file, kDouble);
    write<double>(file, value.toDouble());
  } else if (value.isBool() || value.isInt()) {
    write(file, value.isBool() ? kBool : kInt);
    write(file, value.isBool() ? value.toBool() : value.toInt());
  } else {
    write(file, kNone);
  }
}

int failed(Error error) {
  std::cerr << "ExecuTorch gave the error 0x" << std::hex << static_cast<int>(error) << "\n";
  return 1;
}

}  // namespace

int main(int count, char** arguments) {
  if (count < 4) return 2;
  Module module(arguments[1], std::vector<std::string>(arguments + 4, arguments + count));
  if (const auto error = module.load_forward(); error != Error::Ok) return failed(error);
  std::ifstream inputs(arguments[2], std::ios::binary);
  std::ofstream outputs(arguments[3], std::ios::binary);
  Inputs previous;
  for (int call = 0; inputs.peek() != EOF; ++call) {
    std::cout << "call " << call << std::endl;
    Inputs given;
    for (auto left = read(inputs); left > 0; --left) given.read_value(inputs);
    const auto results = module.forward(given.values);
    if (!results.ok()) return failed(results.error());
    write(outputs, results->size());
    for (const auto& result : *results) write_value(outputs, result);
    previous = std::move(given);
  }
  outputs.close();
  if (!outputs) std::cerr << "The outputs could not be written.\n";
  return outputs ? 0 : 1;
}
