"""The tools of `profctl mcp`."""
