#pragma once

#include <string>
#include <vector>

#include <tensorcall/transport/rendezvous/rendezvous.h>

namespace c10d {
class Backend;
}

namespace tensorcall::detail {

/// For a group that is connected already: what a rendezvous would have told of its members. All
/// ranks must call this.
std::vector<Member> meet_over(c10d::Backend& group, const std::string& name, Duration timeout);

}  // namespace tensorcall::detail
