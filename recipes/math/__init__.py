"""Math recipes."""
