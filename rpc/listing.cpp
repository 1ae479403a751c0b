#include <tensorcall/rpc/listing.h>

namespace tensorcall::detail {
namespace {

struct ListedFunction {
  std::string name;
  std::string signature;
  bool is_users;
};

constexpr Function<"tensorcall.functions", std::vector<ListedFunction>()> kListFunctions;

}  // namespace

void add_listing(Registry& all, const Registry& users) {
  std::vector<ListedFunction> listed;
  for (const FunctionInfo& function : all.functions()) {
    listed.push_back({function.name, function.signature, users.contains(function)});
  }
  all.add<kListFunctions>([listed = std::move(listed)] { return listed; });
}

}  // namespace tensorcall::detail
