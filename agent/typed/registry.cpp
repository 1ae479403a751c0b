#include <tensorcall/agent/typed/registry.h>
#include <tensorcall/base/error.h>
#include <tensorcall/base/text.h>

namespace tensorcall {

Registry& Registry::insert(const detail::FunctionInfo& info, Kind kind,
                           const std::type_info* object_type,
                           std::function<detail::Outcome(void*, Reader&)> run) {
  for (auto [entry, end] = handlers_.equal_range(info.id); entry != end; ++entry) {
    const detail::Handler& other = entry->second;
    const bool is_another_constructor =
        kind == Kind::Constructor && other.kind == kind && other.info.signature != info.signature;
    if (!is_another_constructor) {
      throw UsageError("cannot register " + info.name + info.signature + ": " + other.info.name +
                       other.info.signature +
                       " already has its id; give one of them a name with rpc::Function");
    }
  }
  handlers_.emplace(info.id, detail::Handler{info, kind, object_type, std::move(run)});
  return *this;
}

std::vector<detail::FunctionInfo> Registry::functions() const {
  std::vector<detail::FunctionInfo> all;
  all.reserve(handlers_.size());
  for (const auto& [id, handler] : handlers_) {
    all.push_back(handler.info);
  }
  return all;
}

const detail::Handler& Registry::find(uint64_t id, uint64_t signature_hash) const {
  const auto [first, end] = handlers_.equal_range(id);
  for (auto entry = first; entry != end; ++entry) {
    if (entry->second.info.signature_hash == signature_hash) {
      return entry->second;
    }
  }
  // A handler that has its signature for a name takes calls under any name, as those of Python do.
  if (const auto any = handlers_.find(signature_hash);
      any != handlers_.end() && any->second.info.signature_hash == signature_hash) {
    return any->second;
  }
  for (const char* signature : detail::kPickleSignatures) {
    if (signature_hash == detail::stable_hash(signature)) {
      throw ProtocolError(
          "it is a C++ worker, which runs no pickled Python code; call it with the name of a "
          "function that it has registered, as a str");
    }
  }
  if (first == end) {
    throw ProtocolError("it is not registered there; add it to that worker's Registry");
  }
  std::vector<std::string> known;
  for (auto entry = first; entry != end; ++entry) {
    known.push_back(entry->second.info.name + entry->second.info.signature);
  }
  throw ProtocolError("that worker has another signature: " + detail::join(known));
}

}  // namespace tensorcall
