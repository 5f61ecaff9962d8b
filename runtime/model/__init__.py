"""What a Pipeline does to the user's model object."""
