"""Planning a write: finding its keys' rows, and deciding which rows come and go."""
