"""The defaults, under torch's names. Times are in seconds, and a timeout of 0 is unlimited."""

DEFAULT_INIT_METHOD = "env://"
DEFAULT_NUM_WORKER_THREADS = 16
DEFAULT_RPC_TIMEOUT_SEC = 60.0
DEFAULT_SHUTDOWN_TIMEOUT = 0.0
DEFAULT_STARTUP_TIMEOUT = 300.0
# As a call's timeout, this stands for that of the options.
UNSET_RPC_TIMEOUT = -1.0
