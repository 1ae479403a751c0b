#include <map>
#include <tuple>

#include <c10/core/impl/COW.h>

#include <tensorcall/agent/calls/shared_ownership.h>
#include <tensorcall/base/fork.h>

namespace tensorcall::detail {
namespace {

using Owner = std::unique_ptr<void, c10::DeleterFnPtr>;

/// The storages' own shares, by their contexts. `lock_out_fork` guards them, since a child frees
/// tensors too.
std::multimap<void*, std::shared_ptr<Owner>>& storage_shares() {
  static auto& shares = *new std::multimap<void*, std::shared_ptr<Owner>>;
  return shares;
}

void drop_storage_share(void* context) {
  auto lock = lock_out_fork();
  const auto share = storage_shares().extract(context);
  lock.unlock();
}

}  // namespace

std::shared_ptr<void> share_ownership(const c10::Storage& storage) {
  const auto lock = lock_out_fork();
  if (c10::impl::cow::is_cow_data_ptr(storage.data_ptr())) {
    return std::make_shared<c10::Storage>(
        c10::impl::cow::lazy_clone_storage(*storage.unsafeGetStorageImpl()));
  }
  c10::DataPtr& pointer = storage.mutable_data_ptr();
  const c10::DeleterFnPtr deleter = pointer.get_deleter();
  void* const context = pointer.get_context();
  if (deleter == &drop_storage_share) {
    return storage_shares().find(context)->second;
  }
  // The owner is given the memory last, when nothing can throw any more.
  auto owner = std::make_shared<Owner>(nullptr, deleter);
  if (context != nullptr) {
    storage_shares().emplace(context, owner);
    owner->reset(context);
    std::ignore = pointer.compare_exchange_deleter(deleter, &drop_storage_share);
  }
  return owner;
}

}  // namespace tensorcall::detail
