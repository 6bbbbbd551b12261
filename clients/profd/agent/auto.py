"""Importing this module starts the agent."""

from profd.agent import start

start()
