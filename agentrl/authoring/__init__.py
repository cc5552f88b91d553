"""Help for writing an environment: a starting point, a listing, checks, and playing by hand."""
