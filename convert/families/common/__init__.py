"""What all text families share: their description, the usual parts of a layer, and the code that applies them."""
