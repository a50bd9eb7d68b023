"""The input's schema, declared once."""
