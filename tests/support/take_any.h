#pragma once

#include <utility>
#include <vector>

namespace tensorcall::test {

/// Removes a random item, as a network that delivers in any order would.
template <class T, class Random>
T take_any(std::vector<T>& items, Random& random) {
  std::swap(items[random() % items.size()], items.back());
  T item = std::move(items.back());
  items.pop_back();
  return item;
}

}  // namespace tensorcall::test
