target_sources(tensorcall PRIVATE
  handle.cpp
  ledger.cpp
  owned_object.cpp
  references.cpp
  turnstile.cpp)
