"""Run `python -m replicate check`."""

import argparse
import sys

from replicate.diagnostics import check


def main() -> int:
    parser = argparse.ArgumentParser("python -m replicate")
    commands = parser.add_subparsers(dest="command", required=True)
    text = "test this machine's GPUs, and print a report in Markdown; exit with 1 if a part fails"
    commands.add_parser("check", help=text, description=text)
    parser.parse_args()
    return int(not check.print_report())


if __name__ == "__main__":
    sys.exit(main())
