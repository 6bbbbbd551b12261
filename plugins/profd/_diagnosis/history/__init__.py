"""A run's pace over time: its buckets, and the lasting changes in them."""
