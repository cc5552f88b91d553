"""Turning scored episodes into weight updates."""
