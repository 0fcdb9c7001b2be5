"""The faults. Each waits until it has fired, if anything shows that."""
