"""The ranks of a job: how they find each other, agree and fail together."""
