"""`perftrack sweep`: a range of commits, spread over many cards with Ray."""
