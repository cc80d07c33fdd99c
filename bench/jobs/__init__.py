"""What `bench/compare` runs. A group is a module whose `jobs()` yields jobs, and starts nothing."""
