"""The main module of a contender's process. The race starts it, with the descriptor of their channel."""

import os
import sys
from multiprocessing.connection import Connection

if __name__ == "__main__":
    from entrant import serve

    descriptor = int(sys.argv[1])
    # A worker that held the channel open would hide this process's death.
    os.set_inheritable(descriptor, False)
    serve(Connection(descriptor))
