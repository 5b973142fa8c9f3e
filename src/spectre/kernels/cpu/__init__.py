"""The operations on an x86 CPU, in C."""
