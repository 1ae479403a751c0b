"""Loads the extension. Every other module gets it from here, so that torch comes first."""

import atexit
import os
import threading

import torch  # noqa: F401

from tensorcall import _native as native

__all__ = ["native"]

native.set_main_thread(threading.main_thread().ident or 0)
os.register_at_fork(after_in_child=lambda: native.set_main_thread(threading.get_ident()))
# Exit handlers run last to first, so this follows the one that stops the worker.
atexit.register(native.close_interpreter)
