#include <cstring>

#include <tensorcall/agent/scope_codec.h>
#include <tensorcall/wire/codecs.h>

namespace tensorcall::detail {

CallScope read_scope(Reader& in, Clock::time_point now) {
  CallScope scope;
  scope.deadline = deadline_after(Duration(in.read<uint64_t>() & (UINT64_MAX >> 1U)), now);
  scope.grad_enabled = in.read<bool>();
  scope.context = in.read_size();
  scope.chain.resize(in.read_count(sizeof(uint64_t)));
  in.read_bytes(scope.chain.data(), scope.chain.size() * sizeof(uint64_t));
  for (size_t pairs = in.read_count(2 * sizeof(uint16_t)); pairs > 0; --pairs) {
    const c10::Device from = device_of_code(in.read<uint16_t>());
    in.device_map().emplace_back(from, device_of_code(in.read<uint16_t>()));
  }
  return scope;
}

void write_scope(Writer& out, const CallScope& scope, Duration timeout) {
  out.write(static_cast<uint64_t>(timeout.count()));
  out.write(scope.grad_enabled);
  out.write_size(scope.context);
  out.write_size(scope.chain.size());
  out.write_bytes(scope.chain.data(), scope.chain.size() * sizeof(uint64_t));
  out.write_size(out.device_map().size());
  for (const auto& [from, to] : out.device_map()) {
    out.write(code_of(from));
    out.write(code_of(to));
  }
}

void rewrite_timeout(Writer& out, Duration timeout) {
  const auto count = static_cast<uint64_t>(timeout.count());
  std::memcpy(out.message().body.data(), &count, sizeof count);
}

}  // namespace tensorcall::detail
