"""The OpenAI routes. HTTP, tokenising and detokenising run here, apart from the engine's loop."""
