"""What a request asks beyond sampling: bias, penalties, grammars and logprobs."""
