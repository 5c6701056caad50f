"""``projection="match"``: quantile matching."""
