#include <ATen/ops/zeros.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <tensorcall/base/auth.h>
#include <tensorcall/transport/process_group/gloo.h>
#include <tensorcall/transport/process_group/introductions.h>

namespace tensorcall::detail {
namespace {

/// Every rank's text, by rank. None may be longer than a worker's name.
std::vector<std::string> gather_texts(c10d::Backend& group, const std::string& text,
                                      Duration timeout) {
  constexpr int64_t kRoom = kLongestWorkerName + 1;
  std::vector mine{at::zeros({kRoom}, at::kByte)};
  text.copy(static_cast<char*>(mine[0].data_ptr()), kRoom);
  std::vector<std::vector<at::Tensor>> all{at::zeros({group.getSize(), kRoom}, at::kByte).unbind()};
  c10d::AllgatherOptions options;
  options.timeout = gloo_timeout(timeout);
  group.allgather(all, mine, options)->wait();

  std::vector<std::string> texts;
  for (const at::Tensor& row : all[0]) {
    const std::string padded(static_cast<const char*>(row.data_ptr()), kRoom);
    texts.push_back(padded.substr(0, padded.find('\0')));
  }
  return texts;
}

}  // namespace

std::vector<Member> meet_over(c10d::Backend& group, const std::string& name, Duration timeout) {
  const auto names = gather_texts(group, name, timeout);
  const auto greetings =
      gather_texts(group, std::to_string(kWireVersion) + " " + random_nonce(), timeout);
  std::vector<Member> members;
  members.reserve(greetings.size());
  for (const std::string& greeting : greetings) {
    members.push_back({.name = names[members.size()],
                       .rank = static_cast<Rank>(members.size()),
                       .nonce = greeting.substr(greeting.find(' ') + 1),
                       .version = static_cast<uint32_t>(std::stoul(greeting))});
  }
  return members;
}

}  // namespace tensorcall::detail
