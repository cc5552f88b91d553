"""Training several settings over several seeds, and comparing them."""
