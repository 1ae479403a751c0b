#pragma once

#include <functional>
#include <optional>
#include <type_traits>
#include <utility>

#include <tensorcall/rref/handle.h>

namespace tensorcall {

/// A reference to a `T` that lives on one worker, its owner. The value stays alive while any worker
/// holds a copy of the reference, which can be sent like any other value. Any thread may use it.
///
/// The value may not exist yet. Whatever needs it waits, and reports the error if its creation
/// failed.
template <class T>
class RRef {
 public:
  using value_type = T;

  /// An empty reference. It can be assigned to, compared and sent.
  RRef() = default;
  explicit RRef(detail::RefHandlePtr handle) : target_{std::move(handle)} {}
  explicit RRef(detail::RefTarget target) : target_(std::move(target)) {}

  bool valid() const { return target_.handle != nullptr; }
  WorkerInfo owner() const { return detail::owner_of(target_.handle); }
  bool is_owner() const { return detail::is_owned_here(target_.handle); }
  /// Whether the owner knows of this reference. After `remote`, that is when the request has
  /// arrived, and the tensors that it borrowed may be changed again.
  bool confirmed_by_owner() const { return detail::is_confirmed(target_.handle); }

  /// The same reference, with its own timeout for calls and waits. Zero is unlimited.
  [[nodiscard]] RRef with_timeout(Duration timeout) const {
    RRef copy = *this;
    copy.target_.timeout = timeout;
    return copy;
  }

  /// The value, as it is between two methods. On the owner it is copied as C++ copies it, so a
  /// tensor is the tensor itself.
  T to_here() const {
    if (!is_owner()) {
      return detail::take_result<T>(fetch());
    }
    if constexpr (std::is_void_v<T>) {
      detail::local_object(target_, typeid(void));
    } else {
      return with_local([](const T& value) { return value; });
    }
  }
  T to_here(Duration timeout) const { return with_timeout(timeout).to_here(); }
  Future<T> to_here_async() const { return Future<T>(fetch()); }

  /// The object itself, on its owner. Nothing keeps a method from running at the same time.
  std::add_lvalue_reference_t<T> local_value() const {
    return *static_cast<T*>(detail::local_object(target_, typeid(T)));
  }

  /// On the owner, calls `use(object)` on this thread, taking a turn like a method.
  template <class F>
  auto with_local(F&& use) const {
    using R = std::remove_cvref_t<std::invoke_result_t<F&, T&>>;
    if constexpr (std::is_void_v<R>) {
      detail::with_local_object(target_, typeid(T),
                                [&](void* object) { std::invoke(use, *static_cast<T*>(object)); });
    } else {
      std::optional<R> result;
      with_local([&](T& object) { result.emplace(std::invoke(use, object)); });
      return R(std::move(*result));  // NOLINT(bugprone-unchecked-optional-access)
    }
  }

  /// Calls a method on the owner and waits for its result.
  template <auto Method, class... Args>
  detail::ResultOf<Method> rpc_sync(Args&&... arguments) const {
    return detail::take_result<detail::ResultOf<Method>>(
        call<Method>(detail::CallStyle::Blocking, std::forward<Args>(arguments)...));
  }

  /// Calls a method on the owner. One worker's calls start in the order that it made them.
  template <auto Method, class... Args>
  Future<detail::ResultOf<Method>> rpc_async(Args&&... arguments) const {
    return Future<detail::ResultOf<Method>>(
        call<Method>(detail::CallStyle::Async, std::forward<Args>(arguments)...));
  }

  /// Calls a method, and leaves its result on the owner.
  template <auto Method, class... Args>
  RRef<detail::ResultOf<Method>> remote(Args&&... arguments) const {
    static_assert(!detail::kIsStream<detail::ResultOf<Method>>,
                  "tensorcall: call a stream with rpc_stream");
    return RRef<detail::ResultOf<Method>>(create<Method>(std::forward<Args>(arguments)...));
  }

  /// Starts a method that returns a Stream, and returns the stream of its values.
  template <auto Method, class... Args>
  detail::ResultOf<Method> rpc_stream(Args&&... arguments) const {
    static_assert(detail::kIsStream<detail::ResultOf<Method>>,
                  "tensorcall: rpc_stream needs a function that returns a Stream");
    return detail::ResultOf<Method>::open(
        {create<Method>(std::forward<Args>(arguments)...), target_.timeout},
        detail::method_info<T, Method>());
  }

  /// Two references are equal if they refer to the same value.
  friend bool operator==(const RRef& a, const RRef& b) {
    return detail::refer_to_same_value(a.target_.handle, b.target_.handle);
  }

  /// This is for the library's own use.
  const detail::RefTarget& target() const { return target_; }

 private:
  friend struct Codec<RRef>;

  detail::FuturePtr fetch() const {
    static_assert(std::is_void_v<T> || Sendable<T>,
                  "tensorcall: to_here needs an rpc::Codec for the value's type");
    return detail::fetch(target_, detail::value_type<T>(), &detail::decode_value<T>);
  }

  template <auto Method, class... Args>
  detail::FuturePtr call(detail::CallStyle style, Args&&... arguments) const {
    return detail::start_method_call<detail::SignatureFor<Method>>(
        target_, detail::method_info<T, Method>(), style, detail::result_decoder<Method>(),
        std::forward<Args>(arguments)...);
  }

  template <auto Method, class... Args>
  detail::RefHandlePtr create(Args&&... arguments) const {
    detail::Creation creation(target_, detail::method_info<T, Method>());
    detail::SignatureFor<Method>::write_arguments(creation.arguments(),
                                                  std::forward<Args>(arguments)...);
    return std::move(creation).send();
  }

  detail::RefTarget target_;
};

template <class T>
struct Codec<RRef<T>> {
  static std::string make_name() { return "rref<" + detail::cpp_name<T>() + ">"; }
  static void encode(Writer& out, const RRef<T>& ref) {
    detail::write_ref(out, ref.target_.handle);
  }
  static RRef<T> decode(Reader& in) { return RRef<T>(detail::read_ref(in)); }
};

}  // namespace tensorcall
