#pragma once

#include <string_view>

#include <tensorcall/wire/codecs.h>

namespace tensorcall::test {

/// Not an aggregate, so it needs a codec.
class Angle {
 public:
  explicit Angle(double degrees) : degrees_(degrees) {}
  double degrees() const { return degrees_; }
  bool operator==(const Angle&) const = default;

 private:
  double degrees_;
};

}  // namespace tensorcall::test

template <>
struct tensorcall::Codec<tensorcall::test::Angle> {
  static constexpr std::string_view name = "Angle";
  static void encode(Writer& out, const test::Angle& angle) { out.write(angle.degrees()); }
  static test::Angle decode(Reader& in) { return test::Angle(in.read<double>()); }
};
