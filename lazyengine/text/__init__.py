"""Between text and tokens: chat templates, detokenising, reasoning, tool calls and grammars."""
