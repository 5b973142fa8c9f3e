"""The HTTP server: routes, keys and limits."""
