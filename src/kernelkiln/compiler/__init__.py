"""Source loading, hints, device libraries, worker processes and the cache. Private."""
