"""The decisions of both roles. Events and a time go in, messages come out: no torch, no socket."""
