#include "examples/runs.h"

namespace examples::testing {
namespace {

TEST_CASE("hybrid_parallel learns its baskets, and fails when cut short",
          "[examples][data_parallel]") {
  CHECK(reached_figure({HYBRID_PROGRAM}, R"(2 trainers[^]*Accuracy ([\d.]+)%)") >= 90);
  check_fails_with({HYBRID_PROGRAM, "--world-size", "4", "--steps", "1"}, 1, "misses");
}

}  // namespace
}  // namespace examples::testing
