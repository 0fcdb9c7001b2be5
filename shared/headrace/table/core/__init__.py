"""What every part of a table shares: definition, state, view, transaction, fence and keys."""
