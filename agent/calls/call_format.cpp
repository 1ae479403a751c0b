#include <cstring>

#include <tensorcall/agent/calls/call_format.h>
#include <tensorcall/wire/codecs.h>

namespace tensorcall::detail {

namespace {

constexpr size_t kTermsBytes = 2 * sizeof(uint64_t) + 2;

}  // namespace

void write_scope(Writer& out, const CallScope& scope, const Modes& modes) {
  out.message().body.append(kTermsBytes, '\0');
  out.write(modes);
  out.write_size(scope.context);
  out.write_size(scope.chain.size());
  out.write_bytes(scope.chain.data(), scope.chain.size() * sizeof(uint64_t));
  out.write_size(out.device_map().size());
  for (const auto& [from, to] : out.device_map()) {
    out.write(code_of(from));
    out.write(code_of(to));
  }
}

void fill_in_terms(Writer& out, const RequestTerms& terms) {
  char* next = out.message().body.data();
  boost::pfr::for_each_field(terms, [&](const auto& field) {
    std::memcpy(next, &field, sizeof field);
    next += sizeof field;
  });
}

RequestTerms read_terms(Reader& in) {
  auto terms = in.read<RequestTerms>();
  terms.timeout &= UINT64_MAX >> 1U;
  return terms;
}

Modes read_modes(Reader& in) {
  auto modes = in.read<Modes>();
  for (const auto& [device, dtype] : modes.autocast) {
    if (!c10::isValidDeviceType(device) || !c10::isFloatingType(dtype)) {
      Reader::fail("it asks for an autocast that cannot be");
    }
  }
  return modes;
}

CallScope read_scope(Reader& in) {
  CallScope scope;
  scope.context = in.read_size();
  scope.chain.resize(in.read_count(sizeof(uint64_t)));
  in.read_bytes(scope.chain.data(), scope.chain.size() * sizeof(uint64_t));
  for (size_t pairs = in.read_count(2 * sizeof(uint16_t)); pairs > 0; --pairs) {
    const c10::Device from = device_of_code(in.read<uint16_t>());
    in.device_map().emplace_back(from, device_of_code(in.read<uint16_t>()));
  }
  return scope;
}

}  // namespace tensorcall::detail
