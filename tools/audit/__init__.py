"""The table of CPUs, and the audit of binaries against it. Installs as `ggsmith._audit`."""
