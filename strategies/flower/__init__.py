"""The round on Flower: the strategy, the auditor's handlers, and the messages between them."""
