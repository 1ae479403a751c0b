#include <iostream>

#include <ATen/ATen.h>

#include <tensorcall/launch/launch.h>
#include <tensorcall/rpc/rpc.h>
namespace rpc = tensorcall;

struct Counter {
  at::Tensor add(const at::Tensor& x) { return total += x; }
  at::Tensor total = at::zeros({});
};

int main(int /*argc*/, char** argv) {
  if (auto code = rpc::spawn_workers(2, argv)) {  // Runs this program again, as ranks 0 and 1.
    return *code;
  }
  auto registry = rpc::Registry().add_constructor<Counter>().add<&Counter::add>();
  const bool client = rpc::rank_from_environment() == 0;
  rpc::Agent agent = rpc::init_rpc(client ? "client" : "server", registry);
  if (client) {
    rpc::RRef<Counter> counter = rpc::remote<Counter>("server");  // It lives on the server.
    counter.rpc_async<&Counter::add>(at::scalar_tensor(40));
    std::cout << counter.rpc_sync<&Counter::add>(at::scalar_tensor(2)).item() << '\n';  // 42
  }
}  // The agent serves until both workers get here.
