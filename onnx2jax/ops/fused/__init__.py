"""The operators that only passes create. Their domain is `INTERNAL`."""
