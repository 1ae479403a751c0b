# The Python and PyTorch that ./dev bench installs into .deps/, to measure against. The tests
# also take torchrun from here.
name: tensorcall-bench
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.13.*
  - pytorch=2.14.*=cpu_mkl*
  - numpy=2.*
