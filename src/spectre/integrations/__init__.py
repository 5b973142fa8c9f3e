"""Spectre on other servers: vLLM and SGLang as targets, and stock servers as drafters."""
