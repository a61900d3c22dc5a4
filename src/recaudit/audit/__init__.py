"""The audit: snapshots after a push, forked into probed branches."""
