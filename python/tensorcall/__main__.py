"""usage: python -m tensorcall SCRIPT [ARGS...]
       python -m tensorcall -m MODULE [ARGS...]

Runs a program, and the Python processes that it starts, with tensorcall in the place of
torch.distributed.rpc."""

import os
import sys

from tensorcall._replacement import replace_in_children


def interpreter_flags() -> list[str]:
    """Returns what stands between `python` and `-m tensorcall`."""
    *flags, module = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    if module == "tensorcall":
        flags[-1] = flags[-1].removesuffix("m")  # It may have come with others, as in `-um`.
    return [flag for flag in flags if flag != "-"]


def main() -> None:
    if sys.argv[1:2] in (["-h"], ["--help"]):
        print(__doc__)
        return
    if len(sys.argv) < 2:
        print(__doc__, file=sys.stderr)
        sys.exit(2)
    if sys.flags.ignore_environment or sys.flags.no_site:
        sys.exit("tensorcall: -E, -I and -S keep the replacement out; call replace_torch_rpc()")
    replace_in_children()
    os.execv(sys.executable, [sys.executable, *interpreter_flags(), *sys.argv[1:]])


if __name__ == "__main__":
    main()
