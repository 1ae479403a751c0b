#include <algorithm>
#include <list>

#include <tensorcall/coordination/broadcast.h>
#include <tensorcall/coordination/coordinator.h>
#include <tensorcall/rref/references.h>

namespace tensorcall::detail {

std::vector<FuturePtr> broadcast(const std::shared_ptr<Runtime>& agent,
                                 const std::vector<Target>& targets, const FunctionInfo& function,
                                 Decoder decode, c10::function_ref<void(Writer&)> write) {
  const Coordinator& coordinator = agent->coordinator();
  std::vector<Call> calls;
  std::vector<Rank> callees;
  calls.reserve(targets.size());
  callees.reserve(targets.size());
  for (const Target& target : targets) {
    callees.push_back(
        calls.emplace_back(Call::function(agent, target, function, CallStyle::Async)).callee());
  }

  std::list<DeviceMap> maps;
  std::list<Writer> encodings;
  const auto encoding_for = [&](c10::ArrayRef<DevicePair> map) -> Writer& {
    const auto found = std::ranges::find(encodings, map, &Writer::device_map);
    if (found != encodings.end()) {
      return *found;
    }
    Writer& out = encodings.emplace_back(coordinator.messenger().make_writer());
    out.set_device_map(maps.emplace_back(map.vec()));
    write(out);
    out.check_size();
    coordinator.messenger().snapshot(out.message(), callees);
    for (Blob& blob : out.message().blobs) {
      blob.may_change = false;  // From here on only messages hold it.
    }
    return out;
  };

  for (Call& call : calls) {
    Writer& out = call.arguments();
    Writer& encoding = encoding_for(out.device_map());
    if (call.callee() == coordinator.members().own_rank() &&
        encoding.message().has_device_blobs()) {
      write(out);  // This worker's handler would get the very memory that the others are sent.
      continue;
    }
    out.append(encoding);
    if (const auto* references = encoding.attachments().find<RefAttachment>()) {
      out.attachments().find_or_add<RefAttachment>().handles = references->handles;
    }
  }

  std::vector<FuturePtr> replies;
  replies.reserve(calls.size());
  for (Call& call : calls) {
    replies.push_back(std::move(call).send(decode));
  }
  return replies;
}

}  // namespace tensorcall::detail
