import os

import pytest

# A fork cannot use the OpenMP threads of its parent, so there must be none before torch is loaded.
os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"):
    os.environ.pop(name, None)
pytest.register_assert_rewrite("jobs")
