#include <iostream>

#include <ATen/ATen.h>

#include <tensorcall/tensorcall.h>
namespace rpc = tensorcall;

at::Tensor scale(const at::Tensor& x, double k) {
  return x * k;
}

struct Counter {
  int add(int n) { return total += n; }
  int total = 0;
};

int main(int /*argc*/, char** argv) {
  if (auto code = rpc::spawn_workers(2, argv)) {  // runs this program again, as ranks 0 and 1
    return *code;
  }
  rpc::Registry registry;  // what the other worker may call
  registry.add<&scale, &Counter::add>();
  registry.add_constructor<Counter>();

  const bool client = rpc::rank_from_environment() == 0;
  rpc::Agent agent = rpc::init_rpc(client ? "client" : "server", registry);
  if (client) {
    std::cout << rpc::rpc_sync<&scale>("server", at::ones(3), 2.0).sum().item<float>()
              << '\n';                                            // 6
    rpc::RRef<Counter> counter = rpc::remote<Counter>("server");  // lives on the server
    counter.rpc_sync<&Counter::add>(40);
    std::cout << counter.rpc_async<&Counter::add>(2).get() << '\n';  // 42
  }
  agent.shutdown();  // serves until both are done
}
