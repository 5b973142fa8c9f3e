"""From messages to tokens and back: templates, text, stops, tools, reasoning and grammars."""
