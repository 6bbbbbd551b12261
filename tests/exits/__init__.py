"""Seeded exits and forks during captures, each compared with the same job with no agent."""
