"""The four stages of a step, a file and a method of `Session` each, and what runs them."""
