"""`ggsmith build`: builds a user's project, audits each variant, and packs them behind a launcher."""
