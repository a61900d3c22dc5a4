"""`replay`: simulate stored episodes again, and render them."""
