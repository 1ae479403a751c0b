#include "impala/tensor_file.h"

#include <stdexcept>
#include <tuple>
#include <vector>

#include <torch/csrc/jit/serialization/pickle.h>

#include <tensorcall/train/files/output_file.h>

#include "common/text.h"

namespace impala {

void write_tensors(const std::filesystem::path& path, const Weights& tensors) {
  std::vector<c10::IValue> pairs;
  for (const auto& [name, tensor] : tensors) {
    pairs.emplace_back(c10::ivalue::Tuple::create(name, tensor));
  }
  const std::vector<char> bytes = torch::jit::pickle_save(c10::ivalue::Tuple::create(pairs));
  tensorcall::write_atomically(path, {bytes.data(), bytes.size()});
}

Weights read_tensors(const std::filesystem::path& path) {
  const std::string bytes = examples::file_contents(path);
  Weights tensors;
  try {
    const c10::IValue pairs = torch::jit::pickle_load({bytes.begin(), bytes.end()});
    for (const c10::IValue& pair : pairs.toTupleRef().elements()) {
      const auto [name, tensor] = pair.to<std::tuple<std::string, at::Tensor>>();
      tensors[name] = tensor;
    }
  } catch (const std::exception&) {  // libtorch's text is about its own internals.
    throw std::runtime_error("it is damaged, or is not a file of this example");
  }
  return tensors;
}

const at::Tensor& tensor_named(const Weights& tensors, const std::string& name) {
  const auto found = tensors.find(name);
  if (found == tensors.end()) {
    throw std::runtime_error("it has no tensor " + name);
  }
  return found->second;
}

}  // namespace impala
