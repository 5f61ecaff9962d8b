"""The IR that passes read and edit."""
