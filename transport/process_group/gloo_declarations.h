#pragma once

// ProcessGroupGloo.hpp includes five of Gloo's headers, which libtorch does not install. The build
// points them here. That class holds Gloo's types only through pointers, and gloo.cpp never makes
// or calls one, so the header needs no more than to parse.

#include <chrono>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

namespace gloo {

class Context {
 public:
  void setTimeout(std::chrono::milliseconds);  // NOLINT(readability-identifier-naming)
};

namespace transport {

class Device;
class UnboundBuffer;

}  // namespace transport

namespace rendezvous {

class Store {
 public:
  using Key = const std::string&;
  using Keys = const std::vector<std::string>&;
  using Data = std::vector<char>;

  virtual ~Store() = default;
  virtual void set(Key, const Data&) = 0;
  virtual Data get(Key) = 0;
  virtual void wait(Keys) = 0;
  virtual void wait(Keys, const std::chrono::milliseconds&) = 0;
  virtual bool has_v2_support() = 0;
  virtual std::vector<Data> multi_get(Keys) = 0;
  virtual void multi_set(Keys, const std::vector<Data>&) = 0;
  virtual void append(Key, const Data&) = 0;
  virtual int64_t add(Key, int64_t) = 0;
};

}  // namespace rendezvous
}  // namespace gloo
