"""What perftrack keeps beside asv's results, and how it reaches the disk safely."""
