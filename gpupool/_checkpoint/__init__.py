"""Storing a job's results by the content of its items, so that another run computes only what is missing.

    store.py         `Store`, which is all that a feature uses: find, read and write, many items at a time
    job.py           what decides results besides the items: functions, constants, the initializer, settings
    keys.py          an item's digest, in each format
    occurrences.py   telling equal items apart
    history.py       what each earlier run was computed with, and the warning if that has changed
    values.py        results to bytes and back
    tables.py        the SQL of each format
    database.py      the file: its lock, its transactions, and its errors
    digest/          the digests that files hold

A change of an item or a constant changes the key, so the result is computed again. Any other change gives a warning.
"""
