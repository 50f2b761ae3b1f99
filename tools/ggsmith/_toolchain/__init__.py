"""What building any project for each CPU variant takes. It imports only the standard library."""
