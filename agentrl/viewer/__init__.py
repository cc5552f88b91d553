"""A local web page that shows runs, their episodes and their credit."""
