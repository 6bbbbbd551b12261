"""What the job's threads wait for, and which of them have died."""
