#include <ATen/ops/ones.h>

#include <tensorcall/launch/launch.h>

int main(int /*argc*/, char** argv) {
  if (const auto code = tensorcall::spawn_workers(2, argv)) {
    return *code;
  }
  return at::ones({3}).sum().item().toInt() == 3 ? 0 : 1;
}
