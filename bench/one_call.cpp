// The least that a caller compiles. run.py times it.

#include <tensorcall/rpc/rpc.h>

at::Tensor scale(at::Tensor x, double k);

at::Tensor twice(const at::Tensor& x) {
  return tensorcall::rpc_sync<&scale>("worker1", x, 2.0);
}
