#include <tensorcall/coordination/functions.h>
#include <tensorcall/coordination/name_service.h>
#include <tensorcall/coordination/queue_state.h>
#include <tensorcall/coordination/stream_producer.h>

namespace tensorcall::detail {

void add_coordination_functions(Registry& registry) {
  NameService::add_to(registry);
  QueueState::add_to(registry);
  StreamProducer::add_to(registry);
}

}  // namespace tensorcall::detail
