"""Runs a script on a fake driver: `python -m support.fake_drivers cuda|rocm SCRIPT [ARG ...]`."""

import runpy
import sys
from pathlib import Path

from support.fake_drivers.fixtures import install

if len(sys.argv) < 3 or sys.argv[1] not in ("cuda", "rocm"):
    sys.exit(__doc__)
fake, sys.argv = install(sys.argv[1]), sys.argv[2:]
sys.path.insert(0, str(Path(sys.argv[0]).parent))
try:
    runpy.run_path(sys.argv[0], run_name="__main__")
finally:
    if fake.violations or fake.lost:
        sys.exit("\n".join([*fake.violations, fake.lost or ""]))
