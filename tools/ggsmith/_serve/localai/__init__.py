"""The gRPC service that LocalAI expects of a back end."""
