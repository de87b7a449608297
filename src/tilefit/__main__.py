"""`python -m tilefit`."""

import sys

from tilefit.cli.main import main

sys.exit(main())
