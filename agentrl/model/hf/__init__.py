"""Hugging Face model folders: finding, reading and writing them."""
