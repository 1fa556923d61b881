"""The only code that imports Paddle. Differences between its versions end here."""
