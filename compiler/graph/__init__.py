"""An fx graph's nodes: what is known about each, how values flow, and how calls open and fold."""
