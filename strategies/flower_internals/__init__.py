"""All that depends on Flower's internals, which any release of Flower may change.

Each module checks the hooks that it uses, at its import or before it starts to serve. This file
imports none of them, so that a node never loads what only the server needs.
"""
