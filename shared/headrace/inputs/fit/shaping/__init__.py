"""Shaping records on load: rename, derive, where, hash and drop. `steps` is the way in."""
