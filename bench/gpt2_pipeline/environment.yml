# The Python that the scripts in this folder need.
name: tensorcall-bench-gpt2
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.13.*
  - pytorch=2.14.*=cpu_mkl*
  - transformers=5.*
