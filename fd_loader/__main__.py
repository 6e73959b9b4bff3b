"""`python -m fd_loader`."""

import sys

from fd_loader.cli import main

sys.exit(main())
