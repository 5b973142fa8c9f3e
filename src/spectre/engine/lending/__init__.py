"""The engine as a drafter: it turns sessions' jobs into rows of a step."""
