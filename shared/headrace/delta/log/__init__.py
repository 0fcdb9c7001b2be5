"""The log: following it, adding to it, and keeping it short with checkpoints."""
