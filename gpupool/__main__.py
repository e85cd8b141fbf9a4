"""`python -m gpupool`: check this machine."""

import sys

from gpupool._doctor import main

if __name__ == "__main__":
    sys.exit(main())
