#pragma once

#include <string>

#include <tensorcall/rpc/options.h>
#include <tensorcall/transport/rendezvous.h>

namespace tensorcall::detail {

/// Options with the environment's and the defaults filled in.
struct Settings {
  GroupConfig group;
  Backend backend;
  bool same_host_shortcuts;
  bool pipe_everything;
};

/// Throws a UsageError that names the option or variable at fault.
Settings resolve_settings(const std::string& name, const Options& options);

}  // namespace tensorcall::detail
