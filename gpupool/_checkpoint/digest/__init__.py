"""Digests of values and code, as checkpoints store them.

Every tag, and the order of all that is hashed, is a stored format: a change would lose users' results. So this code
is frozen, and shares nothing with the caches' digest or the serializers, which are free to change.
`tests/test_stored_formats.py` pins it. `format1.py` has the walk, and `format2.py` what that format adds to it.
"""
