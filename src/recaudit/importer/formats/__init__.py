"""Readers of what training frameworks publish. Each adds what it knows to a draft."""
