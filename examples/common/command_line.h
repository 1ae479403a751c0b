#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <limits>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "common/devices.h"

namespace examples {

/// The flags that every example has.
struct CommonFlags {
  int world_size = 2;
  std::uint32_t seed = 1;
  Devices devices;
  bool traffic = false;
};

/// The values that a number may take, both ends included.
template <typename T>
struct Range {
  T min;
  T max = std::numeric_limits<T>::max();
};

/// An example's flags. Each is bound to a variable, which holds its default and must outlive this.
///
/// CLI11 does the parsing. It is hidden here because it takes longer to compile than an example.
class CommandLine {
 public:
  /// Adds --help, --world-size, --seed, --device and --traffic.
  CommandLine(const std::string& program, const std::string& description, CommonFlags& common,
              Range<int> world_sizes);
  CommandLine(CommandLine&&) noexcept;
  CommandLine& operator=(CommandLine&&) noexcept;
  ~CommandLine();

  /// A name such as "--log-interval" is also accepted as "--log_interval".
  void add_number(const std::string& name, int& value, Range<int> range, const std::string& help);
  void add_number(const std::string& name, double& value, Range<double> range,
                  const std::string& help);

  void add_switch(const std::string& name, bool& value, const std::string& help);
  /// Makes it a mistake to give both of these flags, which have been added.
  void forbid_together(const std::string& name, const std::string& other);

  /// Text, which must be one of `choices` if there are any.
  void add_text(const std::string& name, std::string& value,
                const std::vector<std::string>& choices, const std::string& help);

  /// A folder that the example reads itself.
  void add_folder(const std::string& name, std::optional<std::filesystem::path>& path,
                  const std::string& help);

  /// A file that the example opens itself, on the rank that needs it.
  void add_input(const std::string& name, std::optional<std::filesystem::path>& path,
                 const std::string& help);

  /// A file that rank 0 writes when it has trained.
  void add_output(const std::string& name, std::optional<std::filesystem::path>& path,
                  const std::string& help);
  /// The same for a flag that may be repeated, with files whose extension selects their format.
  void add_outputs(const std::string& name, std::vector<std::filesystem::path>& paths,
                   const std::vector<std::string>& extensions, const std::string& help);

  /// A rule for several flags together. `broken` is asked once they have their values.
  void add_rule(std::function<bool()> broken, const std::string& complaint);

  /// Fills in the variables. A launcher's world size takes the place of the default one.
  /// Returns an exit code if the program should end here, having printed the help or the mistake.
  [[nodiscard]] std::optional<int> parse(int argc, char** argv);

  [[nodiscard]] const std::string& program() const;
  [[nodiscard]] const CommonFlags& common() const;

 private:
  struct Parser;
  std::unique_ptr<Parser> parser_;
};

}  // namespace examples
