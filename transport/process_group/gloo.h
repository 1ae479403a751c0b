#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <tensorcall/transport/rendezvous/rendezvous.h>

namespace tensorcall::detail {

/// A connected Gloo group of the rendezvous' members, every one of which must call this.
/// `timeout` is that of an operation with none of its own; zero is unlimited.
c10::intrusive_ptr<c10d::Backend> connect_gloo(Rendezvous& rendezvous, Duration timeout);

/// As good as unlimited for Gloo, which overflows on the largest duration.
inline constexpr std::chrono::milliseconds kLongestGlooWait = std::chrono::years(50);

/// One of our timeouts, as Gloo takes it.
std::chrono::milliseconds gloo_timeout(Duration timeout);

}  // namespace tensorcall::detail
