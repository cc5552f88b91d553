"""TorchTitan models, built from and saved as Hugging Face folders."""
