"""Names the causes of a slow step, from the account that `_analysis` makes of it."""
