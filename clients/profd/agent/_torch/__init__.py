"""All of the agent's use of torch, most of it private API. Imported only after torch is."""
