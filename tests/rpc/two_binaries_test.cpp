#include <unistd.h>

#include "support/probes.h"

using namespace tensorcall::test;

// Only declared: a caller needs no more. Each differs from other_binary.cpp's in a way that keeps
// its size on the wire.
namespace versioned {

struct Point {
  double x;
  int64_t y;
};

struct Range {
  double low;
  double high;
};

int64_t unchanged(int64_t x);
int64_t new_parameter(int64_t x);
int64_t new_result(int64_t x);
double new_field(Point point);
double swapped_fields(Range range);

TEST_CASE("Two binaries that disagree on a signature get an error that shows both", "[identity]") {
  end_shared_cluster();
  const FreePort port;
  Process other(
      [](const Process::Arguments& arguments) {
        return ::execl(OTHER_BINARY_PATH, OTHER_BINARY_PATH, arguments[0].c_str(), nullptr);
      },
      {port.init_method()});
  rpc::Agent agent = Setup(0, 2, port.init_method()).start();

  for (const Form form : kForms) {
    CHECK_FAILS(call<&new_parameter>(form, 1, 1), rpc::ProtocolError, "worker1",
                "versioned::new_parameter(i64) -> i64", "versioned::new_parameter(f64) -> i64");
    CHECK_FAILS(call<&new_result>(form, 1, 1), rpc::ProtocolError, "new_result(i64) -> i64",
                "new_result(i64) -> f64");
    CHECK_FAILS(call<&new_field>(form, 1, Point{1, 2}), rpc::ProtocolError,
                "struct<x: f64, y: i64>", "struct<x: f64, y: f64>");
    CHECK_FAILS(call<&swapped_fields>(form, 1, Range{1, 2}), rpc::ProtocolError,
                "struct<low: f64, high: f64>", "struct<high: f64, low: f64>");
    CHECK(call<&unchanged>(form, 1, 1) == 2);
  }
  agent.shutdown(kPatience);
  CHECK(other.wait() == 0);
}

}  // namespace versioned
