"""Works out from the deaths of a job's processes which failed first, and words it."""
