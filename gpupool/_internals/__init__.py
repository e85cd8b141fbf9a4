"""Other packages' private names, which any release of theirs may change. When an upgrade breaks gpupool, look here.

Each module says which versions it has run on. A test keeps such names out of every other folder.
"""
