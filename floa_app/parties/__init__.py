"""Devices and auditors, and their state. The same code serves simulation and deployment."""
