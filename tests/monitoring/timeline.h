// A merged trace, as a JSON parser that is not ours reads it.
#pragma once

#include <map>
#include <sstream>
#include <string>
#include <vector>

#include <boost/property_tree/json_parser.hpp>

namespace tensorcall::test::monitoring {

struct Span {
  std::string worker;
  std::string category;
  std::string name;
  /// In microseconds.
  double begin;
  double end;
  boost::property_tree::ptree event;

  std::string argument(const std::string& key) const { return event.get("args." + key, ""); }
  std::string arrow() const { return event.get("bind_id", ""); }
};

class Timeline {
 public:
  explicit Timeline(const std::string& json) {
    std::istringstream in(json);
    boost::property_tree::ptree root;
    boost::property_tree::read_json(in, root);
    std::map<int, std::string> workers;
    for (const auto& [key, event] : root.get_child("traceEvents")) {
      const auto name = event.get<std::string>("name");
      if (event.get<char>("ph") == 'X') {
        const auto begin = event.get<double>("ts");
        spans.push_back({workers.at(event.get<int>("pid")), event.get<std::string>("cat"), name,
                         begin, begin + event.get<double>("dur"), event});
      } else if (name == "process_name") {
        workers[event.get<int>("pid")] = event.get<std::string>("args.name");
      }
    }
  }

  std::vector<Span> find(const std::string& worker, const std::string& category,
                         const std::string& end_of_name = "") const {
    std::vector<Span> found;
    for (const Span& span : spans) {
      if (span.worker == worker && span.category == category && span.name.ends_with(end_of_name)) {
        found.push_back(span);
      }
    }
    return found;
  }

  std::vector<Span> spans;
};

}  // namespace tensorcall::test::monitoring
