"""`python -m tests.ray ARGUMENTS` is pytest in a network namespace with only loopback. Nothing else starts Ray."""

import os
import sys

from benchmarks import isolation
from tests.support.scripts import environment

if obstacle := isolation.obstacle():
    print(f"skipped: Ray probes an outside address, and no network namespace can be made here ({obstacle})")
    sys.exit(0)
os.environ.update(environment())
sys.exit(isolation.run_inside(sys.executable, "-m", "pytest", *sys.argv[1:]))
