#include <tensorcall/train/optim/optimizer_shard.h>
#include <tensorcall/train/optim/optimizer_types.h>

namespace tensorcall::detail {

OptimizerType::OptimizerType(std::string options_name, const std::string& encoding)
    : name(std::move(options_name)),
      constructor("new optimizer for " + name, "(parameters, " + encoding + ")") {}

void add_optimizer_type(Registry& registry, const OptimizerType& type,
                        OptimizerRecipe (*read_recipe)(Reader&)) {
  registry.insert(
      type.constructor, Handler::Kind::Function, nullptr, [read_recipe](void*, Reader& in) {
        const auto parameters = in.read<std::vector<NumberedParameter>>();
        OptimizerRecipe recipe = read_recipe(in);
        in.finish();
        Value shard = make_value<OptimizerShard>(parameters, std::move(recipe));
        return Outcome{
            make_value<RRef<OptimizerShard>>(make_local_ref(*scope_agent(), std::move(shard)))};
      });
}

}  // namespace tensorcall::detail
