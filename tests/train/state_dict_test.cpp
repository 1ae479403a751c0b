#include "support/files.h"
#include "train/layers.h"

namespace tensorcall::test {
namespace {

TEST_CASE("A state dict is a copy, which loads into a model of any split", "[state_dict]") {
  shared_cluster(3, serve_layers);
  const auto whole = blocks(0, 0, 3);
  whole(torch::randn({8, 4}));
  const StateDict state = whole.state_dict();
  CHECK(state.size() == 21);
  whole(torch::randn({8, 4}));
  CHECK(state["norm0.num_batches_tracked"].item<int>() == 1);

  const Pipeline split({blocks(1, 0, 1), blocks(2, 1, 3)}, 1);
  const ScratchFolder folder;
  if (GENERATE(false, true)) {
    write_sharded_safetensors(folder / "model", state, 100);
    split.load_safetensors(folder / "model");
  } else {
    split.load_state_dict(state);
  }
  const StateDict loaded = split.state_dict();
  for (const auto& item : state) {
    CHECK(loaded[item.key()].equal(item.value()));
  }
}

TEST_CASE("Stages that share a name are told apart by their numbers", "[state_dict]") {
  shared_cluster(3, serve_layers);
  const auto second = blocks(2, 0, 1);
  const Pipeline model({blocks(1, 0, 1), second}, 1);
  StateDict state = model.state_dict();
  state["1.line0.bias"] = torch::ones({4}, torch::kHalf);
  model.load_state_dict(state);
  CHECK(second.state_dict()["line0.bias"].equal(torch::ones({4})));
  CHECK(model.state_dict()["0.line0.bias"].equal(state["0.line0.bias"]));
}

TEST_CASE("Missing, extra and misshapen names are listed, and nothing is loaded", "[state_dict]") {
  shared_cluster(3, serve_layers);
  const Pipeline model({blocks(1, 0, 1), blocks(2, 1, 2)}, 1);
  const Tensors before = model.state_dict().values();
  StateDict state = blocks(0, 0, 2).state_dict();
  state.erase("line0.bias");
  state.insert("head", torch::ones({}));
  state["line1.bias"] = torch::ones({5});
  CHECK_FAILS(model.load_state_dict(state), CheckpointError, R"(missing: "line0.bias")",
              R"(extra: "head")",
              R"(misshapen: "line1.bias" is Float[5], and the model needs Float[4])");
  const ScratchFile absent;
  CHECK_FAILS(model.load_safetensors(absent.path()), CheckpointError, "worker1", "No such file");
  CHECK(all_equal(model.state_dict().values(), before));

  state["line1.bias"] = torch::ones({4});
  const LoadReport report =
      model.load_state_dict(state, {.allow_missing = true, .allow_extra = true});
  CHECK(report.missing == std::vector<std::string>{"line0.bias"});
  CHECK(report.extra == std::vector<std::string>{"head"});
  CHECK(model.state_dict()["line1.bias"].equal(torch::ones({4})));
}

TEST_CASE("A load follows a prefix and new names, and fills a tied weight from one name",
          "[state_dict]") {
  shared_cluster(3, serve_layers);
  const auto local = std::make_shared<Noise>();
  local->register_buffer("same", local->sum);
  const RemoteModule<Noise> tied(make_rref(local));
  const StateDict state{{"net.total", torch::full({}, 3.0)}, {"other", torch::ones({})}};
  tied.load_state_dict(state, {.prefix = "net.", .rename = [](const std::string& name) {
                                 return name == "sum" ? "total" : name;
                               }});
  CHECK(local->sum.item<int>() == 3);
  CHECK_FAILS(tied.load_state_dict({{"sum", torch::ones({})}, {"same", torch::zeros({})}}),
              CheckpointError, "are given different values");
  CHECK(local->sum.item<int>() == 3);
}

}  // namespace
}  // namespace tensorcall::test
