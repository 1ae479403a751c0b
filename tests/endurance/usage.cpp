#include <filesystem>
#include <fstream>
#include <map>
#include <sstream>

#include "endurance/endurance.h"

namespace tensorcall::test {

Usage own_usage() {
  std::map<std::string, int64_t> status;
  std::ifstream file("/proc/self/status");
  for (std::string line; std::getline(file, line);) {
    std::istringstream words(line);
    std::string name;
    words >> name;
    words >> status[name];
  }
  return {status.at("RssAnon:") + status.at("RssShmem:"), status.at("VmHWM:"), status.at("VmData:"),
          status.at("Threads:"),
          std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {})};
}

void reset_peak() {
  expect(static_cast<bool>(std::ofstream("/proc/self/clear_refs") << "5" << std::flush),
         "cannot reset the peak of resident memory");
}

}  // namespace tensorcall::test
