"""The private audit: secure aggregation, with a rule that judges masked updates. Needs no flwr.

No party receives a device's update whole. docs/threat-model.md says what each still learns.
"""
