"""How the supervisor gets the user's code run without running it: it hands each piece to another thread, as an errand.

`threads` runs errands. `delivery` uses them to bring a task's end to its receiver, behind what the task has printed.
"""
