"""All of the agent's use of torch, most of it private API. It never imports torch first."""
