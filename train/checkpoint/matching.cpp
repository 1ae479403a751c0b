#include <algorithm>
#include <stdexcept>

#include <tensorcall/base/error.h>
#include <tensorcall/train/checkpoint/matching.h>

namespace tensorcall::detail {
namespace {

using Weights = std::vector<SavedWeight>;

/// The place of each name. It is empty if a name comes twice, since each module then counts its
/// layers by itself, and a name says nothing about the place in the whole model.
std::map<std::string, size_t> places_by_name(const Weights& weights) {
  std::map<std::string, size_t> places;
  for (size_t i = 0; i < weights.size(); ++i) {
    if (!weights[i].name.empty() && !places.emplace(weights[i].name, i).second) {
      return {};
    }
  }
  return places;
}

bool is_split_alike(const Checkpoint& saved, const Checkpoint& model) {
  return saved.modules.size() == model.modules.size() &&
         std::ranges::equal(saved.parameters, model.parameters, {}, &SavedWeight::module,
                            &SavedWeight::module);
}

std::string last_part(const std::string& name) {
  return name.substr(name.rfind('.') + 1);
}

/// A model that is split in another way may number its layers anew. Then only a name's last part
/// must agree, and a name that both know must not have moved.
void check_names(const char* kind, const Weights& saved, const Weights& model, bool split_alike) {
  const auto saved_places = places_by_name(saved);
  const bool are_unique = !places_by_name(model).empty();
  for (size_t i = 0; i < model.size(); ++i) {
    const std::string& found = saved[i].name;
    const std::string& wanted = model[i].name;
    if (found.empty() || wanted.empty() || found == wanted) {
      continue;
    }
    if (split_alike || last_part(found) != last_part(wanted) ||
        (are_unique && saved_places.contains(wanted))) {
      throw std::runtime_error(c10::str(kind, " ", i, " is ", quoted_name(found),
                                        " in the checkpoint, and ", quoted_name(wanted),
                                        " in the model"));
    }
  }
}

/// Lists the first few names that only `these` have.
std::string names_only_in(const char* title, const Weights& these, const Weights& others) {
  constexpr int kMostListed = 10;
  std::string list;
  int count = 0;
  for (const SavedWeight& weight : these) {
    if (!weight.name.empty() &&
        std::ranges::find(others, weight.name, &SavedWeight::name) == others.end()) {
      if (++count > kMostListed) {
        return list + ", ...";
      }
      list += (list.empty() ? std::string("; ") + title + ": " : ", ") + quoted_name(weight.name);
    }
  }
  return list;
}

void check_count(const char* kind, const Weights& saved, const Weights& model) {
  if (saved.size() != model.size()) {
    throw std::runtime_error(
        c10::str("it has ", saved.size(), " ", kind, "s, and this optimizer has ", model.size(),
                 names_only_in("missing", model, saved), names_only_in("extra", saved, model)));
  }
}

}  // namespace

void match_parameters(const Checkpoint& saved, const Checkpoint& model) {
  check_count("parameter", saved.parameters, model.parameters);
  const bool split_alike = is_split_alike(saved, model);
  check_names("parameter", saved.parameters, model.parameters, split_alike);
  // A type may have been renamed since, so only the same types in another order are a fault.
  if (split_alike && std::ranges::is_permutation(saved.modules, model.modules)) {
    if (const auto [found, wanted] = std::ranges::mismatch(saved.modules, model.modules);
        found != saved.modules.end()) {
      throw std::runtime_error(c10::str("module ", found - saved.modules.begin(), " is a ",
                                        printable(*found), " in the checkpoint, and a ", *wanted,
                                        " in the model"));
    }
  }
}

Weights match_buffers(const Checkpoint& saved, const Checkpoint& model) {
  if (saved.modules.empty()) {
    return {};
  }
  check_count("buffer", saved.buffers, model.buffers);
  // The user does not choose the order of the buffers, so their names decide, unless the layers
  // have been numbered anew.
  const auto places = places_by_name(saved.buffers);
  const bool is_named_alike = std::ranges::equal(saved.parameters, model.parameters, {},
                                                 &SavedWeight::name, &SavedWeight::name);
  if (is_named_alike && !places_by_name(model.buffers).empty() &&
      std::ranges::all_of(model.buffers, [&](auto& one) { return places.contains(one.name); })) {
    Weights matched;
    for (const SavedWeight& buffer : model.buffers) {
      matched.push_back(saved.buffers[places.at(buffer.name)]);
    }
    return matched;
  }
  check_names("buffer", saved.buffers, model.buffers, is_split_alike(saved, model));
  return saved.buffers;
}

}  // namespace tensorcall::detail
