"""Which requests run in a step, and which pages of the KV cache they hold."""
