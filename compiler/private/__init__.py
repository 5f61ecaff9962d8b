"""The private names of torch that stagecut needs. A test keeps them out of all other files."""
