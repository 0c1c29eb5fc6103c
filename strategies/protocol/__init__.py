"""What the parties send each other, and how it is checked. Needs no flwr."""
