#include <ATen/ops/from_blob.h>
#include <ATen/ops/zeros.h>
#include <c10/util/ScopeExit.h>

#include <tensorcall/base/error.h>
#include <tensorcall/transport/process_group/exchange.h>
#include <tensorcall/transport/process_group/gloo.h>

namespace tensorcall::detail {
namespace {

struct Posted {
  Exchange::Owner memory;
  c10::intrusive_ptr<c10d::Work> work;  // Last, so that it goes first.
};

}  // namespace

void Exchange::send(std::span<char> data, int tag, Owner owner) {
  transfer(true, data, tag, std::move(owner));
}

void Exchange::receive(std::span<char> room, int tag, Owner owner) {
  transfer(false, room, tag, std::move(owner));
}

void Exchange::transfer(bool sending, std::span<char> data, int tag, Owner owner) {
  std::vector tensors{at::from_blob(data.data(), {std::ssize(data)}, at::kByte)};
  c10::intrusive_ptr<c10d::Work> work;
  {
    const std::scoped_lock lock(mutex_, shared_.posting);
    if (interrupted_) {
      throw CancelledError("the transfer was interrupted");
    }
    work = sending ? shared_.backend->send(tensors, peer_, tag)
                   : shared_.backend->recv(tensors, peer_, tag);
    under_way_.insert(work.get());
  }
  const auto forget = c10::make_scope_exit([&] {
    const std::scoped_lock lock(mutex_);
    under_way_.erase(work.get());
  });
  // A wait that times out closes every connection of the group, so deadlines are the agent's job.
  if (!work->wait(kLongestGlooWait)) {
    const std::scoped_lock lock(mutex_);
    kept_.push_back(std::make_shared<Posted>(Posted{std::move(owner), work}));
    throw CancelledError("the transfer was interrupted");
  }
}

void Exchange::signal(int tag) {
  std::vector tensors{at::zeros({1}, at::kByte)};
  const std::scoped_lock lock(mutex_, shared_.posting);
  if (!interrupted_) {
    kept_.push_back(
        std::make_shared<Posted>(Posted{nullptr, shared_.backend->send(tensors, peer_, tag)}));
  }
}

void Exchange::interrupt() {
  const std::scoped_lock lock(mutex_);
  interrupted_ = true;
  for (c10d::Work* work : under_way_) {
    work->abort();
  }
}

}  // namespace tensorcall::detail
