# The gRPC that ./dev bench installs into .deps/, to measure against. Nothing else needs it.
name: tensorcall-bench-grpc
channels:
  - conda-forge
  - nodefaults
dependencies:
  - libgrpc=1.83.*
