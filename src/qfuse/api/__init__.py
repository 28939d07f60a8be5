"""The public calls, which join the stages into one job."""
