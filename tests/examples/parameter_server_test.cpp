#include "examples/runs.h"

namespace examples::testing {
namespace {

TEST_CASE("parameter_server learns in one update a round, and fails when cut short", "[examples]") {
  CHECK(reached_figure({SERVER_PROGRAM, "--world-size", "4", "--rounds", "200"},
                       R"(Accuracy ([\d.]+)% after 200 updates)") >= 95);
  check_fails_with({SERVER_PROGRAM, "--seed", "2", "--rounds", "1"}, 1, "after 1 update misses");
}

}  // namespace
}  // namespace examples::testing
