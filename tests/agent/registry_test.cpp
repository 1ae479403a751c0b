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

inline namespace v1 {
std::string tagged();
}
template <int N>
std::vector<int> numbered(int);
template <class T>
struct Shelf {
  static int make();
  template <int N>
  T at() const;
  int operator()() const;
};

TEST_CASE("A name keeps its template arguments and inline namespaces", "[identity]") {
  using rpc::detail::function_info;
  using rpc::detail::method_info;
  using Bytes = Shelf<unsigned char>;
  CHECK(function_info<&tagged>().name == "registries::v1::tagged");
  CHECK(function_info<&numbered<1>>().name == "registries::numbered<1>");
  CHECK(function_info<&Bytes::make>().name == "registries::Shelf<unsigned char>::make");
  CHECK(method_info<Bytes, &Bytes::at<2>>().name == "registries::Shelf<unsigned char>::at<2>");
  CHECK(method_info<Bytes, &Bytes::operator()>().name ==
        "registries::Shelf<unsigned char>::operator()");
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
