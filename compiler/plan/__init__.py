"""The plan as data, as text and as a page."""
