#include <algorithm>

#include <tensorcall/agent/typed/exception_types.h>

namespace tensorcall::detail {

Failure ExceptionTypes::describe(const std::exception_ptr& error) const {
  Failure failure = Failure::thrown(error);
  // An error of a further call has its registered exception already, if it has one.
  if (types_.empty() || failure.root_cause) {
    return failure;
  }
  try {
    std::rethrow_exception(error);
  } catch (const std::exception& thrown) {
    failure.registered = encode_if_registered(thrown);
  } catch (...) {  // NOLINT(bugprone-empty-catch): only a std::exception can be registered.
  }
  return failure;
}

std::optional<EncodedException> ExceptionTypes::encode_if_registered(
    const std::exception& error) const try {
  for (const bool takes_bases : {false, true}) {
    for (const Type& type : types_) {
      if (auto content =
              takes_bases || *type.id == typeid(error) ? type.encode(error) : std::nullopt) {
        return EncodedException{type.name, std::move(*content)};
      }
    }
  }
  return std::nullopt;
} catch (...) {
  return std::nullopt;  // Its codec failed, so the caller gets a RemoteError.
}

std::exception_ptr ExceptionTypes::to_exception(const Failure& failure,
                                                const std::string& operation,
                                                const std::string& worker) const {
  if (failure.kind == ErrorKind::Remote && failure.registered) {
    if (const auto type = std::ranges::find(types_, failure.registered->type, &Type::name);
        type != types_.end()) {
      try {
        return type->rebuild(failure.registered->content, {failure, worker});
      } catch (...) {  // NOLINT(bugprone-empty-catch): a RemoteError still says what happened.
      }
    }
  }
  return failure.to_exception(operation, worker);
}

}  // namespace tensorcall::detail
