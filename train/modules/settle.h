#pragma once

#include <vector>

#include <tensorcall/agent/runtime/future.h>

namespace tensorcall::detail {

/// Like `wait_all`, but a failure is thrown only once all are done, and is the first in the list.
template <class T>
auto settle_all(const std::vector<Future<T>>& futures) {
  for (const Future<T>& future : futures) {
    future.state()->wait_until(kNoDeadline);
  }
  for (const Future<T>& future : futures) {
    future.state()->value();
  }
  return wait_all(futures);
}

}  // namespace tensorcall::detail
