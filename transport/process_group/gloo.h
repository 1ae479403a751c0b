#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <tensorcall/transport/rendezvous/rendezvous.h>

namespace tensorcall::detail {

/// Connects a Gloo group of the rendezvous' members, every one of which must call this.
/// `timeout` is that of an operation with none of its own; zero is unlimited.
c10::intrusive_ptr<c10d::Backend> connect_gloo(Rendezvous& rendezvous, Duration timeout);

/// This stands for no timeout, since Gloo overflows on the largest duration.
inline constexpr std::chrono::milliseconds kLongestGlooWait = std::chrono::years(50);

/// Converts one of our timeouts, of which zero is unlimited, into one that Gloo can take.
std::chrono::milliseconds gloo_timeout(Duration timeout);

}  // namespace tensorcall::detail
