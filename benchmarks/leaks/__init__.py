"""Attacks by a server or an auditor that follows the private protocol, on all that it sees."""
