# The Python that ./dev installs into .deps/: for the Python package, its tests, the benchmarks and
# torchrun. Its PyTorch must be the release of the libtorch in ../environment.yml.
name: tensorcall-bench
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.13.*
  - pytorch=2.14.*=cpu_mkl*
  - numpy=2.*
  - cloudpickle=3.*
  - pytest
  - mypy
  - pip
  - pip:  # conda-forge lacks Gymnasium and expecttest for this Python.
      - gymnasium[mujoco]==1.*
      - mujoco==3.12.*  # The release of ../environment.yml.
      - expecttest==0.3.*  # PyTorch's own tests import it.
