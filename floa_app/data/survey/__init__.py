"""What sites tell of their data in place of a sample, and the faults that this shows."""
