#include <future>

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include <tensorcall/transport/bulk/buffer_pool.h>
#include <tensorcall/transport/bulk/direct_reads.h>

#include "transport/messages.h"

namespace tensorcall::detail {
namespace {

/// A sender and a receiver in this process, each of which knows the other as rank 0.
struct ReadPair {
  ReadPair() { sender.allow(0); }

  Message message_of(size_t body_bytes, size_t blobs, size_t blob_bytes) const {
    Message message = test::numbered_message(1, body_bytes);
    for (size_t blob = 0; blob < blobs; ++blob) {
      test::numbered_message(blob, blob_bytes)
          .body.copy(message.blobs.emplace_back(config.buffers->allocate(blob_bytes)).data(),
                     blob_bytes);
    }
    return message;
  }

  DirectReads::Outcome read(const Message& offer) {
    const auto outcome = std::make_shared<std::promise<DirectReads::Outcome>>();
    receiver.read(0, offer.body, [outcome](auto result) { outcome->set_value(std::move(result)); });
    return outcome->get_future().get();
  }

  const TransportConfig config{.buffers = std::make_shared<BufferPool>(0)};
  DirectReads sender{config, [](const auto& task) { task(); }};
  DirectReads receiver{config, [](const auto& task) { task(); }};
};

}  // namespace

TEST_CASE_METHOD(ReadPair,
                 "a direct read copies a message of any shape, unless its sender has given up",
                 "[heartbeats]") {
  const auto [body, blobs, blob_bytes, channel] = GENERATE(
      table<size_t, size_t, size_t, TensorChannel>({{10, 1, 100'000, TensorChannel::DirectRead},
                                                    {300'000, 0, 0, TensorChannel::DirectRead},
                                                    {10, 1, 3'000'001, TensorChannel::Cma},
                                                    {100'000, 3, 2'000'003, TensorChannel::Cma}}));
  const Message sent = message_of(body, blobs, blob_bytes);
  Message message = sent;
  const Message offer = sender.offer(0, 1, message).value();
  const DirectReads::Outcome outcome = read(offer);
  if (!outcome.message) {
    SKIP("memory cannot be read directly here");
  }
  CHECK(outcome.channel == channel);
  CHECK(test::are_equal({*outcome.message}, {sent}));

  SECTION("which keeps the message until it hears of that") {
    CHECK(test::are_equal({*sender.take_back(0, 1).message}, {sent}));
    CHECK_THROWS(sender.take_back(0, 1));
  }
  SECTION("after which nothing is delivered") {
    sender.drop(0);
    CHECK_FALSE(read(offer).message);
  }
}

TEST_CASE_METHOD(ReadPair, "a direct read maps a shared snapshot, and copies the rest") {
  Message sent = message_of(10, 2, 5'000'001);
  sent.blobs.insert(sent.blobs.begin() + 1, message_of(0, 1, 100'000).blobs.front());
  Message message = sent;
  config.buffers->snapshot(message, Sharing::Shared);
  const Blob snapshot = message.blobs.back();
  const DirectReads::Outcome outcome = read(sender.offer(0, 1, message).value());
  if (!outcome.message) {
    SKIP("memory cannot be read directly here");
  }
  CHECK(test::are_equal({*outcome.message}, {sent}));
  CHECK(BufferPool::shared_snapshot_of(snapshot)->is_mapped_by_a_receiver());
}

}  // namespace tensorcall::detail
