#include <algorithm>
#include <cstring>

#include <tensorcall/train/modules/module_tensors.h>
#include <tensorcall/train/optim/optimizer_shard.h>
#include <tensorcall/train/optim/optimizer_types.h>

namespace tensorcall::detail {
namespace {

std::optional<double> rate_of(const OptimizerPtr& optimizer) try {
  if (!optimizer || optimizer->param_groups().empty()) {
    return std::nullopt;
  }
  return optimizer->param_groups().front().options().get_lr();
} catch (const c10::Error&) {
  return std::nullopt;  // A user's options need not override get_lr.
}

ShardReport make_shard(std::vector<OptimizerShard::GroupRecipe> groups) {
  ShardReport report;
  std::vector<std::shared_ptr<const std::vector<ModuleLink>>> models;
  for (const auto& group : groups) {
    for (const NumberedParameter& parameter : group.parameters) {
      ShardReport::Origin& reported = report.origins.emplace_back();
      if (const auto origin = origin_of(parameter.ref)) {
        const auto model = std::ranges::find(models, origin->model) - models.begin();
        if (model == std::ssize(models)) {
          models.push_back(origin->model);
          report.models.push_back(*origin->model);
        }
        reported = {model, origin->place, origin->name};
      }
    }
  }
  const Value shard = make_value<OptimizerShard>(std::move(groups));
  for (const OptimizerShard::Group& group : shard.as<OptimizerShard>().groups()) {
    report.rates.push_back(rate_of(group.optimizer));
  }
  report.shard = RRef<OptimizerShard>(make_local_ref(*scope_agent(), shard));
  return report;
}

}  // namespace

OptimizerType::OptimizerType(std::string options_name, const std::string& encoding)
    : name(std::move(options_name)),
      constructor("new optimizer for " + name, "(groups of parameters and " + encoding + ")") {}

std::shared_ptr<void> zeroed_memory(size_t size, size_t alignment) {
  const std::align_val_t aligned{alignment};
  return {std::memset(::operator new(size, aligned), 0, size),
          [aligned](void* memory) { ::operator delete(memory, aligned); }};
}

void add_optimizer_type(Registry& registry, const OptimizerType& type,
                        OptimizerRecipe (*read_recipe)(Reader&)) {
  registry.insert(
      type.constructor, Handler::Kind::Function, nullptr, [read_recipe](void*, Reader& in) {
        std::vector<OptimizerShard::GroupRecipe> groups;
        for (auto& parameters : in.read<std::vector<std::vector<NumberedParameter>>>()) {
          groups.push_back({std::move(parameters), read_recipe(in)});
        }
        in.finish();
        return Outcome{make_value<ShardReport>(make_shard(std::move(groups)))};
      });
}

}  // namespace tensorcall::detail
