"""What the workers' processes do when a task wakes them."""
