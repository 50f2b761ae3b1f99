"""The `ggsmith` command. `main` is the way in."""
