"""Sampling from vLLM servers, over HTTP."""
