"""The engine's own process: starting it, its loop, and the client that talks to it."""
