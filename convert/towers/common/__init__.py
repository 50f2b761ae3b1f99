"""What all vision families share: their description, the usual towers, and the projector file."""
