"""Ids for the things that one process tells another about: segments, definitions, globals and streams.

They all come from one counter, so that one kind of message can withdraw any of them.
"""

import itertools

# Unique in this process, and never 0. Any thread may call it.
new_id = itertools.count(1).__next__
