"""The entry point of the ``symmem`` command, which spares ``symmem emulate`` torch's import."""

import argparse
import sys

from . import emulate


def main() -> int:
    if sys.argv[1:2] != ["emulate"]:
        from symmem import _cli

        return _cli.main()
    parser = argparse.ArgumentParser(prog="symmem emulate", description=emulate.__doc__)
    emulate.configure(parser)
    return emulate.run(parser.parse_args(sys.argv[2:]))
