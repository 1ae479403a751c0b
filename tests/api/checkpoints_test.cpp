#include <torch/nn/modules/linear.h>

#include "api/user.h"

namespace user {
namespace {

TEST_CASE("API: safetensors", "[api]") {
  const Folder folder;
  const rpc::TensorInfo info{.name = "w", .dtype = at::kFloat, .shape = {2}};
  const rpc::SafetensorsMetadata metadata{{"format", "pt"}};
  rpc::SafetensorsWriter first(folder.path / "one", {info}, metadata);
  rpc::SafetensorsWriter writer(std::move(first));
  writer = rpc::SafetensorsWriter(folder.path / "two", {info}, metadata);
  writer.write("w", at::ones({2}));
  writer.commit();

  const rpc::SafetensorsReader reader(folder.path / "two");
  REQUIRE((reader.tensors().at(0) == info && reader.metadata() == metadata));
  const rpc::TensorInfo& found = *reader.find("w");
  REQUIRE((found.name == "w" && found.dtype == at::kFloat && found.shape.size() == 1));
  const rpc::StateDict state{{"w", reader.read("w")}};
  rpc::write_safetensors(folder.path / "one", state, metadata);
  rpc::write_sharded_safetensors(folder.path / "model", state, 100);
  REQUIRE(rpc::read_safetensors(folder.path / "model")["w"].equal(at::ones({2})));
}

TEST_CASE("API: state dicts, parameter groups and checkpoints", "[api]") {
  const Solo solo(rpc::Registry().add_module<torch::nn::Linear, int64_t, int64_t>());
  const auto path = solo.folder.path / "file";
  rpc::manual_seed(1);
  const rpc::RemoteModule<torch::nn::Linear> line("solo", 2, 2);
  const rpc::Pipeline pipeline({line}, 1);
  const rpc::LoadOptions options;
  REQUIRE((options.prefix.empty() && !options.rename && !options.allow_missing &&
           !options.allow_extra));
  const rpc::LoadReport report = line.load_state_dict(pipeline.state_dict(), options);
  REQUIRE((report.missing.empty() && report.extra.empty()));
  pipeline.load_state_dict(line.state_dict(), options);
  rpc::write_safetensors(path, line.state_dict());
  line.load_safetensors(path, options);
  pipeline.load_safetensors(path, options);

  const rpc::ParameterGroup group(line.parameters(), torch::optim::SGDOptions(1));
  rpc::DistributedOptimizer optimizer({group});
  const rpc::CheckpointValues values{{"batch", 7}};
  optimizer.save(path, values);
  optimizer.save_async(path, values).get();
  REQUIRE(optimizer.load(path).at("batch").toInt() == 7);
}

}  // namespace
}  // namespace user
