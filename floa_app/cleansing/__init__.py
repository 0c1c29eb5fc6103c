"""Removing backdoors by distillation, and searching for their triggers."""
