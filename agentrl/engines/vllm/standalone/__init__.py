"""Put on the path of vLLM's own Python, so it holds nothing but what runs there."""
