"""The papers' experiments that are no ordinary run."""
