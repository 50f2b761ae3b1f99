"""What goes beside a set of GGUF files: a model card, checksums, reports and a Modelfile for Ollama."""
