target_sources(tensorcall PRIVATE
  clocks.cpp
  inquiry.cpp
  prometheus.cpp
  quoting.cpp
  status.cpp
  timeline.cpp
  trace.cpp
  trace_file.cpp)
