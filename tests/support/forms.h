// Ways to make one call in every form.
#pragma once

#include <array>
#include <cstdint>

#include <tensorcall/rpc/rpc.h>

namespace tensorcall::test {

enum class Form : uint8_t { Sync, Async, Remote };
inline constexpr std::array kForms{Form::Sync, Form::Async, Form::Remote};

template <auto F, class... Args>
detail::ResultOf<F> call(Form form, const Target& target, const Args&... arguments) {
  if (form == Form::Sync) {
    return rpc_sync<F>(target, arguments...);
  }
  return form == Form::Async ? rpc_async<F>(target, arguments...).get()
                             : remote<F>(target, arguments...).to_here();
}

template <auto Method, class T, class... Args>
detail::ResultOf<Method> call_method(Form form, const RRef<T>& object, const Args&... arguments) {
  if (form == Form::Sync) {
    return object.template rpc_sync<Method>(arguments...);
  }
  return form == Form::Async ? object.template rpc_async<Method>(arguments...).get()
                             : object.template remote<Method>(arguments...).to_here();
}

}  // namespace tensorcall::test

/// Repeats the test for each form of call.
#define ANY_FORM GENERATE(Catch::Generators::from_range(::tensorcall::test::kForms))
/// Repeats the test with the caller itself and with a peer as the target.
#define SELF_OR_PEER GENERATE(0, 1)
