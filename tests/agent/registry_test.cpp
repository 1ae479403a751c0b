#include "support/probes.h"

using namespace tensorcall::test;

namespace registries {

struct Account {
  double deposit(double amount) { return balance += amount; }
  double balance = 0;
};

template <class T>
struct Box {
  T get() const { return value; }
  T value;
};

at::Tensor scale(const at::Tensor& x, double k) {
  return x * k;
}
rpc::Future<std::vector<int32_t>> list_later(std::string_view text);

constexpr rpc::Function<"registries::scale", void()> impostor;

TEST_CASE("A function is known by its qualified name and the shape of its signature",
          "[identity]") {
  const auto text = [](const rpc::detail::FunctionInfo& info) {
    return info.name + info.signature;
  };
  CHECK(text(rpc::detail::function_info<&scale>()) == "registries::scale(tensor, f64) -> tensor");
  CHECK(text(rpc::detail::function_info<&list_later>()) ==
        "registries::list_later(string) -> list<i32>");
  CHECK(text(rpc::detail::function_info<impostor>()) == "registries::scale() -> void");
  CHECK(text(rpc::detail::method_info<Account, &Account::deposit>()) ==
        "registries::Account::deposit(f64) -> f64");
  CHECK(text(rpc::detail::method_info<Box<int>, &Box<int>::get>()) ==
        "registries::Box<int>::get() -> i32");
}

TEST_CASE("GCC's and Clang's spellings of a name come to the same", "[identity]") {
  using rpc::detail::parse_member_name;
  using rpc::detail::parse_qualified_name;
  CHECK(parse_qualified_name("const char* f() [with auto F = app::{anonymous}::run]") ==
        "app::run");
  CHECK(parse_qualified_name("const char *f() [F = &app::(anonymous namespace)::run]") ==
        "app::run");
  CHECK(parse_member_name("const char* f() [with auto F = &app::Box<long int>::get]") == "get");
  CHECK(parse_member_name("const char *f() [F = &app::Box<long>::get]") == "get");
}

TEST_CASE("Two entries with one id are an error at registration", "[identity]") {
  rpc::Registry registry;
  registry.add<&scale, &Account::deposit>().add_constructor<Account, double>();
  CHECK_FAILS(registry.add<&scale>(), rpc::UsageError, "registries::scale");
  CHECK_FAILS(registry.add<impostor>([] {}), rpc::UsageError, "scale() -> void",
              "scale(tensor, f64)");
  CHECK_FAILS((registry.add_concurrent_methods<Account, &Account::deposit>()), rpc::UsageError,
              "deposit");
  CHECK_FAILS((registry.add_constructor<Account, float>()), rpc::UsageError, "Account(float)");
  CHECK_NOTHROW(registry.add_constructor<Account>());
}

}  // namespace registries
