#pragma once

#include <string>

#include <tensorcall/base/text.h>

namespace tensorcall::detail {

/// Eight hexadecimal digits that stand for a job, or for where it met. Anyone may see them.
inline std::string job_label(const std::string& job) {
  std::string label;
  for (uint64_t hash = stable_hash(job); label.size() < 8; hash >>= 8U) {
    label += "0123456789abcdef"[(hash ^ (hash >> 4U)) & 0xfU];
  }
  return label;
}

}  // namespace tensorcall::detail
