// A user's optimizer and options are opaque, and go through libtorch's archives.

#include <sstream>
#include <stdexcept>

#include <torch/serialize/archive.h>

#include <tensorcall/train/checkpoint/archive.h>
#include <tensorcall/train/optim/optimizer_types.h>

namespace tensorcall::detail {
namespace {

std::string archive_bytes(c10::function_ref<void(torch::serialize::OutputArchive&)> fill) {
  torch::serialize::OutputArchive archive;
  fill(archive);
  std::ostringstream bytes;
  archive.save_to(bytes);
  return std::move(bytes).str();
}

torch::serialize::InputArchive open_archive(std::string_view bytes) {
  torch::serialize::InputArchive archive;
  archive.load_from(bytes.data(), bytes.size());
  return archive;
}

OptimizerState save_archive(const torch::optim::Optimizer& optimizer,
                            const std::vector<LocalParameter>& /*parameters*/) {
  return {.archive = archive_to_value(archive_bytes([&](auto& out) { optimizer.save(out); }))};
}

void load_archive(torch::optim::Optimizer& optimizer,
                  const std::vector<LocalParameter>& /*parameters*/, const OptimizerState& saved) {
  if (!saved.archive) {
    throw std::runtime_error("it has no state for the optimizer's load() to read");
  }
  auto archive = open_archive(value_to_archive(*saved.archive));
  optimizer.load(archive);
}

OptimizerState save_nothing(const torch::optim::Optimizer& optimizer,
                            const std::vector<LocalParameter>& /*parameters*/) {
  if (!optimizer.state().empty()) {
    throw std::runtime_error("the optimizer has state, but does not override save() and load()");
  }
  return {};
}

OptimizerState refuse_to_save(const torch::optim::Optimizer& /*optimizer*/,
                              const std::vector<LocalParameter>& /*parameters*/) {
  throw std::runtime_error(
      "the optimizer overrides save() but not load(), so its state would be lost");
}

void load_nothing(torch::optim::Optimizer& /*optimizer*/,
                  const std::vector<LocalParameter>& /*parameters*/, const OptimizerState& saved) {
  if (saved.archive) {
    throw std::runtime_error("it has state, but the optimizer does not override save() and load()");
  }
}

}  // namespace

StateFormat user_state_format(bool overrides_save, bool overrides_load) {
  if (!overrides_save) {
    return {&save_nothing, &load_nothing};
  }
  return {overrides_load ? &save_archive : &refuse_to_save, &load_archive};
}

void write_archived_options(Writer& out, const torch::optim::OptimizerOptions& options) {
  try {
    out.write(archive_bytes([&](auto& archive) { options.serialize(archive); }));
  } catch (const c10::Error& error) {
    throw UsageError(
        "cannot send " + c10::demangle(typeid(options).name()) +
        ", which needs an rpc::Codec or serialize(): " + error.what_without_backtrace());
  }
}

void read_archived_options(Reader& in, torch::optim::OptimizerOptions& options) {
  const auto bytes = in.read<std::string>();
  auto archive = open_archive(bytes);
  options.serialize(archive);
}

}  // namespace tensorcall::detail
