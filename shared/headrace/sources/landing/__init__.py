"""Landing folders: listing, the seen log, and loading each file once and in order."""
