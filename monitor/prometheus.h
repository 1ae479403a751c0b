#pragma once

#include <string>
#include <vector>

#include <tensorcall/agent/runtime/stats.h>

namespace tensorcall {

/// In Prometheus's text format, version 0.0.4. Every sample has the worker's name as a label.
std::string to_prometheus(const Stats& stats);
/// For several workers of one group.
std::string to_prometheus(const std::vector<Stats>& workers);

}  // namespace tensorcall
