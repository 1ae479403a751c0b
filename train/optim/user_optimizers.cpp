// A user's optimizer and options are opaque, and go through libtorch's archives.

#include <algorithm>
#include <sstream>

#include <torch/serialize/archive.h>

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

at::Tensor indices_of(const std::vector<LocalParameter>& parameters) {
  std::vector<int64_t> indices(parameters.size());
  std::ranges::transform(parameters, indices.begin(), &LocalParameter::index);
  return at::tensor(indices);
}

void save_archive(const torch::optim::Optimizer& optimizer,
                  const std::vector<LocalParameter>& parameters,
                  std::vector<SavedParameter>& saved) {
  std::string bytes = archive_bytes([&](auto& archive) { optimizer.save(archive); });
  saved.front().state = {
      {"archive", at::from_blob(bytes.data(), {std::ssize(bytes)}, at::kByte).clone()},
      {"covers", indices_of(parameters)}};
}

void load_archive(torch::optim::Optimizer& optimizer, const std::vector<LocalParameter>& parameters,
                  const std::vector<SavedParameter>& saved) {
  const auto& entries = saved.front().state;
  if (!entries.contains("archive") || !entries.contains("covers") ||
      !entries.at("covers").equal(indices_of(parameters))) {
    throw CheckpointError(
        "the state of an optimizer that libtorch lacks loads only if the same parameters share an "
        "owner as when it was saved");
  }
  const at::Tensor& bytes = entries.at("archive");
  auto archive = open_archive({static_cast<const char*>(bytes.const_data_ptr()), bytes.nbytes()});
  optimizer.load(archive);
}

void save_nothing(const torch::optim::Optimizer& optimizer,
                  const std::vector<LocalParameter>& /*parameters*/,
                  std::vector<SavedParameter>& /*saved*/) {
  if (!optimizer.state().empty()) {
    throw CheckpointError("the optimizer has state, but does not override save() and load()");
  }
}

void load_nothing(torch::optim::Optimizer& /*optimizer*/,
                  const std::vector<LocalParameter>& /*parameters*/,
                  const std::vector<SavedParameter>& saved) {
  if (!std::ranges::all_of(saved, [](const auto& one) { return one.state.empty(); })) {
    throw CheckpointError("it has state, but the optimizer does not override save() and load()");
  }
}

}  // namespace

StateFormat user_state_format(bool overrides_save) {
  return overrides_save ? StateFormat{&save_archive, &load_archive}
                        : StateFormat{&save_nothing, &load_nothing};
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
