#pragma once

#include <string>

#include <c10/util/intrusive_ptr.h>

#include <tensorcall/base/fork.h>
#include <tensorcall/base/time.h>

namespace c10d {
class Store;
}

namespace tensorcall::detail {

using StorePtr = c10::intrusive_ptr<c10d::Store>;

struct ServedStore {
  /// Keeps the server's sockets from forked children, and must outlive the store.
  ForkRule rule;
  StorePtr store;
};

StorePtr open_file_store(const std::string& path);
/// Serves a store at `endpoint`, or with `on_every_interface` at its port.
ServedStore serve_store(const Endpoint& endpoint, bool on_every_interface);
/// Waits until the deadline for the server to be there.
StorePtr reach_store(const Endpoint& endpoint, Deadline deadline);

}  // namespace tensorcall::detail
