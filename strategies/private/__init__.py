"""The private audit: secure aggregation, with a rule that judges masked updates. Needs no flwr.

No party receives a device's update whole. That does not hide every example: the auditor can rebuild
a small device's, and the server many of the root data's. docs/threat-model.md says how.
"""
