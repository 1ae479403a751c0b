target_sources(tensorcall PRIVATE
  bundle.cpp
  deadlock.cpp
  handle.cpp
  ledger.cpp
  object_lock.cpp
  owned_object.cpp
  references.cpp
  turn_queue.cpp
  turn_scheduler.cpp)
