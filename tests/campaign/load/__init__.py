"""What keeps the cluster busy, and remembers all that it was given."""
