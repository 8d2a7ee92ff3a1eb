"""Whole commands from a cold process, on a pack that has already been built."""

import argparse
import subprocess
import sys
import time
from pathlib import Path
from statistics import median


def seconds(*arguments: str) -> float:
    start = time.perf_counter()
    subprocess.run([Path(sys.executable).with_name("kvpack"), *arguments], check=True, capture_output=True)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pack", nargs="?", default="samples/handbook.txt.safetensors", help="Default: `make demo`'s.")
    pack = parser.parse_args().pack
    if not Path(pack).is_file():
        parser.error(f"There is no {pack}. Name a pack, or run: make demo")
    commands = {
        "kvpack --help": (["--help"], 9),
        "kvpack inspect": (["inspect", pack], 9),
        "kvpack ask, to the first token": (["ask", pack, "What is this about?", "--max-new-tokens", "1"], 3),
    }
    for name, (arguments, runs) in commands.items():
        print(f"{name}: {median(seconds(*arguments) for _ in range(runs)):.2f} s (median of {runs})", flush=True)


if __name__ == "__main__":
    main()
