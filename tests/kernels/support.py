import os
from pathlib import Path

from symmem.testing import run_ranks


def interpret(body, world, **options):
    def main(rank):
        os.environ["TRITON_INTERPRET"] = "1"
        return body(rank)

    return run_ranks(main, world, **options)


def line(mark):
    """The site in probes.py that is marked so."""
    path = Path(__file__).with_name("probes.py")
    numbered = enumerate(path.read_text().splitlines(), 1)
    return f"{path}:{next(n for n, text in numbered if text.endswith(f'# line: {mark}'))}"
