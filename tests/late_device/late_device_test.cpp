#include "late_device/late_device.h"

#include <array>
#include <future>
#include <optional>

#include <ATen/DeviceAccelerator.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "catch_and_torch.h"

namespace late = tensorcall::test::late;
using Catch::Matchers::ContainsSubstring;

namespace {

struct LateDevice {
  static c10::Device installed() {
    late::install();
    return {"late:0"};
  }

  c10::Device device = installed();
  c10::impl::VirtualGuardImpl backend{device.type()};
  c10::Stream main = backend.getStream(device);
  c10::Stream side = backend.getStreamFromGlobalPool(device);

  [[nodiscard]] at::Tensor filled(float value) const { return at::full({4}, value, device); }

  static c10::Event event_on(c10::Stream stream) {
    c10::Event event(stream.device_type());
    event.record(stream);
    return event;
  }

  static float read_on(c10::Stream stream, const at::Tensor& tensor) {
    const c10::StreamGuard guard(stream);
    return tensor.cpu()[0].item<float>();
  }
};

}  // namespace

TEST_CASE_METHOD(LateDevice, "the late device gives a wrong value until the reader waits") {
  CHECK(at::getAccelerator() == device.type());
  const at::Tensor x = (filled(2) * 3 + 1).clone();
  const c10::Event written = event_on(main);
  x.add_(1);
  CHECK(std::isnan(read_on(side, x)));
  written.block(side);
  CHECK(read_on(side, x) == 7);
  CHECK(read_on(main, x) == 8);
}

TEST_CASE_METHOD(LateDevice, "the late device poisons a block that is freed too early") {
  const std::string care = GENERATE("none", "record_stream", "wait");
  const std::int64_t reused = late::reused_blocks();
  at::Tensor doubled;
  {
    const at::Tensor x = filled(2);
    event_on(main).block(side);
    const c10::StreamGuard guard(side);
    doubled = x * 2;
    if (care == "record_stream") {
      x.record_stream(side);
    } else if (care == "wait") {
      event_on(side).block(main);
    }
  }
  const float value = read_on(side, doubled);
  CHECK((care == "none" ? std::isnan(value) : value == 4));
  CHECK(late::reused_blocks() - reused == (care == "none" ? 1 : 0));
}

TEST_CASE_METHOD(LateDevice, "the late device copies pinned memory late, and pageable at once") {
  const at::Tensor pageable = at::ones({4});
  const at::Tensor pinned = pageable.pin_memory();
  REQUIRE(pinned.is_pinned());
  const at::Tensor early = pageable.to(device, at::kFloat, true);
  const at::Tensor later = pinned.to(device, at::kFloat, true);
  pageable.fill_(2);
  pinned.fill_(2);
  CHECK(read_on(main, early) == 1);
  CHECK(read_on(main, later) == 2);

  pinned.copy_(filled(3), true);
  std::array<float, 4> raw{};
  late::copy_async(raw.data(), early.data_ptr(), sizeof raw, main);
  const c10::Event copied = event_on(main);
  CHECK_FALSE(copied.query());
  CHECK_FALSE(copied.query());
  CHECK(pinned[0].item<float>() == 2);
  CHECK(raw[3] == 0);
  CHECK(copied.query());
  CHECK(pinned[0].item<float>() == 3);
  CHECK(raw[3] == 1);
}

TEST_CASE_METHOD(LateDevice, "the late devices exchange tensors only by a copy") {
  const at::Tensor here = filled(5);
  const at::Tensor there = here.to(c10::Device("late:1"));
  CHECK(late::device_of(there.data_ptr<float>() + 3) == 1);
  CHECK(late::device_of(&here) == -1);
  CHECK((there * at::scalar_tensor(2)).sum().item<float>() == 40);
  CHECK_THROWS_WITH(here.dot(there), ContainsSubstring("same device"));
  CHECK_THROWS_WITH(here.dot(at::ones({4})), ContainsSubstring("same device"));
  CHECK_THROWS(here + there);
  CHECK_THROWS_WITH(here.to(c10::Device("late:2")), ContainsSubstring("late:2"));
}

TEST_CASE_METHOD(LateDevice, "a hold on a late stream stops that stream alone") {
  std::optional<late::Hold> hold(std::in_place, main);
  const at::Tensor x = filled(1);
  const c10::Event written = event_on(main);
  auto reader = std::async(std::launch::async, [&] { return read_on(main, x); });
  for (int i = 0; i < 10; ++i) {
    CHECK_FALSE(written.query());
  }
  CHECK(std::isnan(read_on(side, x)));
  hold.reset();
  CHECK(reader.get() == 1);

  const std::int64_t before = late::device_synchronizations();
  x.add_(1);
  backend.synchronizeDevice(device.index());
  CHECK(read_on(side, x) == 2);
  CHECK(late::device_synchronizations() == before + 1);
}

TEST_CASE_METHOD(LateDevice, "a model trains on the late device as on the CPU") {
  const auto train = [](c10::Device place) {
    at::manual_seed(1);
    torch::nn::Embedding embedding(10, 4);
    torch::nn::Conv1d convolution(3, 3, 1);
    torch::nn::LSTM lstm(4, 5);
    torch::nn::Linear linear(5, 10);
    torch::nn::ModuleList model(embedding, convolution, lstm, linear);
    model->to(place);
    torch::optim::Adam optimizer(model->parameters(), 0.01);
    const at::Tensor words = at::randint(10, {6, 3}, at::kLong).to(place);
    std::vector<at::Tensor> gradients;
    for (int step = 0; step < 3; ++step) {
      optimizer.zero_grad();
      const at::Tensor scores = linear(std::get<0>(lstm(convolution(embedding(words)).relu())));
      at::cross_entropy_loss(scores.flatten(0, 1), words.flatten()).backward();
      optimizer.step();
    }
    for (const at::Tensor& parameter : model->parameters()) {
      gradients.push_back(parameter.grad().flatten());
    }
    return at::cat(gradients).cpu();
  };
  CHECK(at::allclose(train(c10::Device("late:1")), train(c10::kCPU), 1e-3, 1e-6));
}

TEST_CASE_METHOD(LateDevice, "a sparse tensor is built, taken apart and added on the late device") {
  device = GENERATE(c10::Device("late:0"), c10::Device("late:1"));
  const at::Tensor expected = at::eye(3).to_sparse();
  const at::Tensor built =
      at::_sparse_coo_tensor_unsafe(expected._indices().to(device), expected._values().to(device),
                                    {3, 3}, expected.options().device(device));
  CHECK_FALSE(built.is_coalesced());
  CHECK(built.detach()._values().device() == device);
  CHECK(built._indices().cpu().equal(expected._indices()));
  CHECK(expected.to(device).clone().cpu().to_dense().equal(at::eye(3)));
  const at::Tensor sum = at::ones({3, 3}, device).add_((built + built).coalesce());
  CHECK(sum.cpu().equal(1 + 2 * at::eye(3)));
}
