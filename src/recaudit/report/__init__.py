"""Results as tables, figures, pages and video."""
