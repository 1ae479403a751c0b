#pragma once

#include <torch/csrc/distributed/c10d/HashStore.hpp>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

namespace tensorcall::detail {

/// A backend keeps its store for life, and needs it only to connect. Detaching ours lets the
/// server close, which frees its port for the next rendezvous.
class DetachableStore final : public c10d::PrefixStore {
 public:
  explicit DetachableStore(std::string prefix)
      : PrefixStore(std::move(prefix), c10::make_intrusive<c10d::HashStore>()) {}

  void attach(c10::intrusive_ptr<c10d::Store> store) { store_ = std::move(store); }
  void detach() { store_ = c10::make_intrusive<c10d::HashStore>(); }
};

}  // namespace tensorcall::detail
