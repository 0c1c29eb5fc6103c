"""The exchange between the server and its auditors. Needs no flwr."""
