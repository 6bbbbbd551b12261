"""Answers as Markdown, short enough to paste into an issue or a chat."""
