"""The flags that measure.py gives to every worker, for those in Python."""

import argparse


def worker_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--init-method", required=True)
    parser.add_argument("--seconds", type=float, required=True)
    parser.add_argument("--min-samples", type=int, required=True)
    parser.add_argument("--task", nargs=2, action="append", default=[], metavar=("KIND", "SIZE"))
    return parser
