"""Chooses each tensor's type, and encodes its values."""
