"""What OpenAI's completions and chat completions have in common. It registers no route."""
