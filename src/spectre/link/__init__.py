"""ZeroMQ sockets that carry the core's messages, and the keys that guard them."""
