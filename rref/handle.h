#pragma once

#include <memory>
#include <optional>
#include <typeinfo>
#include <vector>

#include <c10/util/FunctionRef.h>

#include <tensorcall/agent/calls/call.h>

// The compiled half of RRef<T>. A null handle is a UsageError wherever one is needed.

namespace tensorcall::detail {

class RefHandle;
using RefHandlePtr = std::shared_ptr<const RefHandle>;

/// A handle, and how long to wait on it. Unset means the agent's default.
struct RefTarget {
  RefHandlePtr handle;
  std::optional<Duration> timeout = {};
};

RefHandlePtr make_local_ref(Runtime& agent, Value value);
/// Returns a reference to a part of an object that lives here. Its users take turns at that object.
RefHandlePtr make_part_ref(const RefHandlePtr& whole, Value part);

const WorkerInfo& owner_of(const RefHandlePtr& handle);
bool is_owned_here(const RefHandlePtr& handle);
bool is_confirmed(const RefHandlePtr& handle);
bool refer_to_same_value(const RefHandlePtr& a, const RefHandlePtr& b);

/// Waits until the value exists, and returns it. Only its owner may call this.
void* local_object(const RefTarget& ref, const std::type_info& type);
/// Calls `use` on this thread, in the object's turn. Only its owner may call this.
void with_local_object(const RefTarget& ref, const std::type_info& type,
                       c10::function_ref<void(void*)> use);
/// On the owner: calls `use` on this thread, in the turns of all the values at once. The object
/// whose method made one of the references counts too, since the value may be its member.
void with_local_turns(const std::vector<RefHandlePtr>& refs, c10::function_ref<void()> use);
FuturePtr fetch(const RefTarget& ref, const ValueType& type, Decoder decode);
/// A fetch that asks for this wire name gets a value of any type, after the name of that type.
inline constexpr const char* kAnyType = "any";
/// Asks the owner for the value, even if that is this worker.
FuturePtr fetch_as(const RefTarget& ref, const std::string& wire_name, Decoder decode);
Call begin_method_call(const RefTarget& ref, const FunctionInfo& method, CallStyle style);

/// The object is kept alive until the call is over.
template <class Signature, class... Args>
FuturePtr start_method_call(const RefTarget& ref, const FunctionInfo& method, CallStyle style,
                            Decoder decode, Args&&... arguments) {
  Call call = begin_method_call(ref, method, style);
  Signature::write_arguments(call.arguments(), std::forward<Args>(arguments)...);
  return std::move(call).send(decode, ref.handle);
}

void write_ref(Writer& out, const RefHandlePtr& handle);
RefHandlePtr read_ref(Reader& in);

/// A request that makes a value and leaves it on the callee, while it is being written.
class Creation {
 public:
  /// Makes the value by a function or a constructor.
  Creation(const std::shared_ptr<Runtime>& agent, const Target& target,
           const FunctionInfo& function);
  /// Makes the value by a method of an object, on the same owner.
  Creation(const RefTarget& object, const FunctionInfo& method);
  Creation(const Creation&) = delete;
  Creation& operator=(const Creation&) = delete;
  ~Creation();

  Writer& arguments() { return call_.arguments(); }
  RefHandlePtr send() &&;

 private:
  void write_head(Runtime& agent, const FunctionInfo& function);

  RefHandlePtr object_;
  Call call_;
  RefHandlePtr result_;
};

}  // namespace tensorcall::detail
