#include <ATen/ops/ones.h>

#include <tensorcall/launch/launch.h>
#include <tensorcall/rpc/rpc.h>

at::Tensor total(const at::Tensor& x) {
  return x.sum();
}

int main(int /*argc*/, char** argv) {
  namespace rpc = tensorcall;
  if (const auto code = rpc::spawn_workers(2, argv)) {
    return *code;
  }
  const int rank = rpc::rank_from_environment().value_or(0);
  const rpc::Agent agent = rpc::init_rpc(std::to_string(rank), rpc::Registry().add<&total>());
  return rpc::rpc_sync<&total>(1 - rank, at::ones({3})).item().toInt() == 3 ? 0 : 1;
}
