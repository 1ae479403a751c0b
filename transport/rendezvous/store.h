#pragma once

#include <string>

#include <c10/util/intrusive_ptr.h>

#include <tensorcall/base/auth.h>
#include <tensorcall/base/endpoint.h>
#include <tensorcall/base/time.h>

namespace c10d {
class Store;
}

namespace tensorcall::detail {

using StorePtr = c10::intrusive_ptr<c10d::Store>;

StorePtr open_file_store(const std::string& path);

// These two wait until the deadline for the server to be there.

/// Connects to libtorch's TCPStore, which a launcher such as torchrun serves.
StorePtr reach_launchers_store(const Endpoint& endpoint, Deadline deadline);
/// Connects to a StoreServer. If that has another token, this throws a WrongToken.
StorePtr reach_own_store(const Endpoint& endpoint, const Signer& signer, Deadline deadline);

}  // namespace tensorcall::detail
