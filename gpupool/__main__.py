"""`python -m gpupool`: check this machine."""

import sys

from gpupool._parent.doctor import main

if __name__ == "__main__":
    sys.exit(main())
