"""The change feed: change scans, the scan window, the memory quota and subscriptions."""
