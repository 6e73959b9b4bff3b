"""Build the quantized weight cache on a CPU: `fd-loader cache build`, runnable from a clone or by the launcher."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from fd_loader.cli import main

if __name__ == "__main__":
    sys.exit(main(["cache", "build", *sys.argv[1:]]))
