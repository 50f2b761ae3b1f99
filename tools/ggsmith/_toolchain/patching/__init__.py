"""Pins sources, stages them with their patches, and reviews a new pin."""
