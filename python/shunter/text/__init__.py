"""Converts between text and token ids. Subfolders handle chats, tool calls and grammars."""
