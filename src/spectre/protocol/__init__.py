"""What a target and a drafter must agree on. docs/protocol.md is the specification."""
