#include "device/devices.h"

namespace placement {
namespace {

using namespace tensorcall::test;

struct Mixed {
  at::Tensor first;
  std::vector<at::Tensor> rest;
};

std::pair<Mixed, std::vector<c10::Device>> locate(Mixed mixed) {
  std::vector<c10::Device> devices{mixed.first.device()};
  std::ranges::transform(mixed.rest, std::back_inserter(devices), &where);
  return {std::move(mixed), devices};
}

c10::Device pass_on(const at::Tensor& x) {
  return rpc::rpc_sync<&where>(kUnmapped, x);
}

void serve(Setup& worker) {
  add_device_handlers(worker);
  set_device_maps(worker);
  worker.registry.add<&locate, &pass_on>();
}

bool has_channel(const rpc::Stats& stats, int peer, rpc::TensorChannel channel) {
  return std::ranges::count(stats.peers.at(peer).path.channels, channel) == 1;
}

/// The error of a group of two in which worker0 has these options.
std::string start_up_error(const std::function<void(rpc::Options&)>& configure_caller,
                           const std::vector<c10::Device>& devices_of_callee = {}) {
  return error_of<rpc::UsageError>([&] {
           const LocalCluster workers(2, [&](Setup& worker) {
             if (worker.rank == 0) {
               configure_caller(worker.options);
             } else {
               worker.options.devices = devices_of_callee;
             }
           });
         })
      .what();
}

/// Likewise, for a mistake that a worker sees by itself.
std::string own_error(const std::function<void(rpc::Options&)>& configure) {
  return error_of<rpc::UsageError>([&] {
           const LocalCluster alone(1, [&](Setup& worker) { configure(worker.options); });
         })
      .what();
}

using Catch::Matchers::ContainsSubstring;

TEST_CASE("Arguments follow the device map, and results and fetches its inverse", "[device_maps]") {
  device_group(serve);
  const Form form = ANY_FORM;
  const int to = GENERATE(0, kSwapped);
  const at::Tensor x = torch::rand({SMALL_OR_LARGE});
  // On its owner, to_here gives the value itself.
  const bool comes_back = form != Form::Remote || to != 0;
  for (const int index : {0, 1}) {
    const at::Tensor placed = x.to(device(index));
    CHECK(call<&where>(form, to, placed) == device(1 - index));
    const at::Tensor back = call<&identity>(form, to, placed);
    CHECK(back.device() == device(comes_back ? index : 1 - index));
    CHECK(back.cpu().equal(x));
    CHECK(back.data_ptr() != placed.data_ptr());
    CHECK(call<&make_pending>(form, to, 1.0, 3, device(index)).device() ==
          device(comes_back ? 1 - index : index));
  }
  CHECK(call<&where>(form, to, x) == at::kCPU);
}

TEST_CASE("A handler's calls follow its own worker's map", "[device_maps]") {
  device_group(serve);
  CHECK(rpc::rpc_sync<&pass_on>(kSwapped, pending(1, 3, device(0))) == device(1));
}

TEST_CASE("A device's views, other dtypes and empty tensors arrive as a CPU's do",
          "[device_maps]") {
  device_group(serve);
  const int to = GENERATE(0, kSwapped, kCrossed);
  const at::Tensor cube = torch::rand({4, 6, 5}).to(device(0));
  for (const at::Tensor& x : {cube.transpose(0, 2), cube.slice(1, 1, 6, 2), cube[2], cube[1][1][1],
                              cube.slice(0, 0, 0), cube.to(at::kHalf), cube.gt(0.5)}) {
    const at::Tensor back = rpc::rpc_sync<&identity>(to, x);
    CHECK(back.device() == device(0));
    CHECK(back.dtype() == x.dtype());
    CHECK(back.cpu().equal(x.cpu()));
    CHECK((!x.is_non_overlapping_and_dense() || back.strides() == x.strides()));
  }
}

TEST_CASE("A sparse tensor on a device stays sparse, and follows the map", "[device_maps]") {
  device_group(serve);
  const int to = GENERATE(0, kSwapped, kCrossed);
  const at::Tensor indices = torch::tensor({{0, 2, 2}, {1, 0, 3}});
  const at::Tensor values = torch::rand({3});
  const at::Tensor x =
      at::_sparse_coo_tensor_unsafe(indices.to(device(0)), values.to(device(0)), {3, 4},
                                    at::TensorOptions(device(0)).layout(at::kSparse));
  CHECK(rpc::rpc_sync<&where>(to, x) == (to == kCrossed ? at::kCPU : device(1)));
  const at::Tensor back = rpc::rpc_sync<&identity>(to, x);
  CHECK(back.device() == device(0));
  CHECK(back._indices().cpu().equal(indices));
  CHECK(back._values().cpu().equal(values));
}

TEST_CASE("Each tensor of a message is placed by its own entry", "[device_maps]") {
  device_group(serve);
  const int64_t size = SMALL_OR_LARGE;
  const c10::Device cpu = at::kCPU;

  const Mixed sent{pending(0, size, device(0)),
                   {pending(1, size, cpu), pending(2, size, device(1)), pending(3, 7, device(0))}};
  const auto [back, there] = call<&locate>(ANY_FORM, kSwapped, sent);
  CHECK(there == std::vector{device(1), cpu, device(0), device(1)});
  CHECK(locate(back).second == locate(sent).second);
  CHECK(holds(back.first, 0));
  for (size_t i = 0; i < back.rest.size(); ++i) {
    CHECK(holds(back.rest[i], static_cast<double>(i + 1)));
  }
}

TEST_CASE("A map may pair the CPU with a device", "[device_maps]") {
  device_group(serve);
  const int64_t size = SMALL_OR_LARGE;
  const c10::Device cpu = at::kCPU;
  const Mixed sent{pending(4, size, device(0)), {pending(5, size, cpu)}};
  const auto [back, there] = call<&locate>(ANY_FORM, kCrossed, sent);
  CHECK(there == std::vector{cpu, device(0)});
  CHECK(locate(back).second == std::vector{device(0), cpu});
  CHECK(holds(back.first, 4));
  CHECK(holds(back.rest.at(0), 5));
}

TEST_CASE("A message may have over a thousand of a device's small tensors", "[device_maps]") {
  device_group(serve);
  const at::Tensor numbers = torch::arange(1100.0);
  const Mixed sent{numbers, numbers.to(device(0)).unbind()};
  // After this, two workers on one host read each other's memory, which takes few pieces at a time.
  rpc::rpc_sync<&identity>(kCrossed, torch::zeros({100'000}));
  const Mixed back = rpc::rpc_sync<&locate>(kCrossed, sent).first;
  CHECK(torch::stack(back.rest).cpu().equal(numbers));
}

TEST_CASE("Tensors go through a device's channel, or else through pinned memory", "[device_maps]") {
  const rpc::Agent& agent = device_group(serve).agent();
  const at::Tensor x = pending(1, 100'000, device(0));
  const auto growth_by_call_to = [&](int peer) {
    const rpc::Traffic before = agent.stats().traffic;
    CHECK(rpc::rpc_sync<&arrives_with>(peer, x, 1.0));
    const rpc::Traffic after = agent.stats().traffic;
    return std::pair(after.device_bytes - before.device_bytes,
                     after.staged_bytes - before.staged_bytes);
  };
  const std::pair<uint64_t, uint64_t> direct{x.nbytes(), 0};
  const std::pair<uint64_t, uint64_t> staged{0, x.nbytes()};
  CHECK(growth_by_call_to(kSwapped) == (has_device_channels() ? direct : staged));
  CHECK(growth_by_call_to(kCrossed) == staged);

  const rpc::Stats stats = agent.stats();
  CHECK(has_channel(stats, kCrossed, rpc::TensorChannel::PinnedHost));
  if (!on_real_gpu()) {
    // The better channel cannot see the peer's devices, which would have ended the process.
    CHECK_FALSE(has_channel(stats, kSwapped, rpc::TensorChannel::CudaXth));
    CHECK(has_channel(stats, kSwapped, rpc::TensorChannel::CudaIpc) ==
          (has_device_channels() && allows_shortcuts()));
    CHECK(has_channel(stats, kSwapped, rpc::TensorChannel::CudaBasic) ==
          (has_device_channels() && !allows_shortcuts()));
  }
}

TEST_CASE("A channel that knows peers by their process serves one agent of each", "[device_maps]") {
  need_device();
  if (on_real_gpu() || !has_device_channels() || !allows_shortcuts()) {
    SKIP("these agents would not use that channel");
  }
  LocalCluster workers(3, [](Setup& worker) {
    add_device_handlers(worker);
    worker.options.set_device_map(0, {{device(0), device(0)}});
  });
  for (const int caller : {1, 2}) {
    REQUIRE(eventually([&] {
      CHECK(workers[caller].rpc_sync<&arrives_with>(0, pending(caller, 5, device(0)), caller));
      return workers[caller].stats().traffic.device_bytes != 0;
    }));
  }
  CHECK(has_channel(workers[0].stats(), 1, rpc::TensorChannel::CudaIpc));
  CHECK_FALSE(has_channel(workers[0].stats(), 2, rpc::TensorChannel::CudaIpc));
  CHECK(has_channel(workers[0].stats(), 2, rpc::TensorChannel::CudaBasic));
}

TEST_CASE("A pair of which one has no channels goes through the host", "[device_maps]") {
  need_device();
  const int without = GENERATE(0, 1);
  LocalCluster workers(2, [&](Setup& worker) {
    add_device_handlers(worker);
    worker.options.set_device_map(1 - worker.rank, {{device(0), device(0)}});
    worker.options.device_channels = worker.rank != without;
  });
  for (int i = 0; i < 20; ++i) {
    CHECK(holds(workers[0].rpc_sync<&identity>(1, pending(i, 5, device(0))), i));
  }
  for (const int rank : {0, 1}) {
    CHECK(workers[rank].stats().traffic.device_bytes == 0);
    CHECK(workers[rank].stats().traffic.staged_bytes == sizeof(float) * 5 * 20);
  }
}

TEST_CASE("A tensor on a device that the map lacks is an error at once", "[device_maps]") {
  const rpc::Agent& agent = device_group(serve).agent();
  const Form form = ANY_FORM;
  const rpc::Target patient{kUnmapped, 0s};
  CHECK_FAILS(call<&where>(form, patient, pending(1, 3, device(0))), rpc::UsageError,
              device(0).str(), "set_device_map");
  CHECK_FAILS(call<&make_pending>(form, patient, 1.0, 3, device(0)), rpc::UsageError, "worker3",
              "result", device(0).str(), "set_device_map");
  if (device(1) != device(0)) {
    CHECK_FAILS(call<&where>(form, kCrossed, pending(1, 3, device(1))), rpc::UsageError,
                device(1).str());
  }
  CHECK(agent.stats().pending_calls == 0);
  CHECK(call<&where>(form, kUnmapped, torch::ones({3})) == at::kCPU);
}

TEST_CASE("A map that is wrong in itself is an error at start-up", "[device_maps]") {
  need_device();
  const c10::Device absent(device(0).type(), 99);
  const auto error_of_map = [](const rpc::DeviceMap& map) {
    return own_error([&](rpc::Options& options) { options.set_device_map(0, map); });
  };
  CHECK_THAT(error_of_map({{device(0), device(0)}, {at::kCPU, device(0)}}),
             ContainsSubstring("one-to-one") && ContainsSubstring("rank 0"));
  CHECK_THAT(error_of_map({{absent, device(0)}}), ContainsSubstring(absent.str()));
  CHECK_THAT(error_of_map({{"cpu", "meta"}}), ContainsSubstring("not an accelerator"));
  CHECK_THAT(own_error([](rpc::Options& options) {
               options.set_device_map("worker0", {{device(0), device(0)}});
               options.set_device_map("worker0", {{device(0), at::kCPU}});
             }),
             ContainsSubstring("one-to-one") && ContainsSubstring("worker0"));
  CHECK_THAT(own_error([](rpc::Options& options) {
               options.set_device_map("worker0", {{device(0), device(0)}});
               options.set_device_map(0, {{device(0), device(0)}});
             }),
             ContainsSubstring("under its name and under its rank"));
  CHECK_THAT(own_error([](rpc::Options& options) {
               options.devices = {at::kCPU};
               options.set_device_map(0, {{device(0), at::kCPU}});
             }),
             ContainsSubstring("options.devices"));
  CHECK_THAT(own_error([&](rpc::Options& options) { options.devices = {absent}; }),
             ContainsSubstring(absent.str()));
  CHECK_FAILS(rpc::DevicePair("gpu", "cpu"), rpc::UsageError, "gpu", "is not a device");
  CHECK_FAILS(rpc::DevicePair(-1, 0), rpc::UsageError, "is not a device");
  CHECK(rpc::DevicePair(0, 1) == rpc::DevicePair("cuda", "cuda:1"));
}

TEST_CASE("A map that does not fit its peer is an error at start-up", "[device_maps]") {
  need_device();
  const c10::Device absent(device(0).type(), 99);
  const auto mapping = [](const std::string& peer, c10::Device to) {
    return [=](rpc::Options& options) { options.set_device_map(peer, {{device(0), to}}); };
  };
  CHECK_THAT(start_up_error(mapping("nobody", device(0))),
             ContainsSubstring("device map") && ContainsSubstring("nobody"));
  CHECK_THAT(start_up_error(mapping("worker1", absent)),
             ContainsSubstring("worker1") && ContainsSubstring(absent.str()));
  CHECK_THAT(start_up_error(mapping("worker1", device(0)), {at::kCPU}),
             ContainsSubstring("worker1") && ContainsSubstring("options.devices"));
}

TEST_CASE("A dynamic group's map may name a member that joins later", "[device_maps]") {
  need_device();
  needs_tensorpipe_backend();
  end_shared_cluster();
  const FreePort port;
  const auto join = [&](int rank, const std::vector<c10::Device>& devices) {
    Setup worker(rank, 1, port.init_method());
    add_device_handlers(worker);
    make_dynamic(worker);
    worker.options.devices = devices;
    if (rank == 0) {
      worker.options.set_device_map("worker1", {{device(0), device(1)}});
      worker.options.set_device_map("worker2", {{device(0), device(1)}});
    }
    return worker.start();
  };
  const rpc::Agent caller = join(0, {});
  const rpc::Agent with_device = join(1, {});
  const rpc::Agent without = join(2, {at::kCPU});
  const at::Tensor x = pending(3, 5, device(0));
  CHECK(caller.rpc_sync<&where>("worker1", x) == device(1));
  CHECK(holds(caller.rpc_sync<&identity>("worker1", x), 3));
  for (int i = 0; i < 50; ++i) {
    CHECK_FAILS(caller.rpc_sync<&where>("worker2", x), rpc::UsageError, "worker2", "device map",
                "options.devices");
  }
  // Nothing has been written into the device that it may not use.
  for (const auto channel :
       {rpc::TensorChannel::CudaXth, rpc::TensorChannel::CudaIpc, rpc::TensorChannel::CudaBasic}) {
    CHECK_FALSE(has_channel(caller.stats(), 2, channel));
  }
}

}  // namespace
}  // namespace placement
